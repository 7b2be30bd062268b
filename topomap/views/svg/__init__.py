"""Draws a machine, or a plan, as an SVG picture."""
