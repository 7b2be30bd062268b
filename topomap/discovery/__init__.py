"""Puts the readers together: load, locate and record."""
