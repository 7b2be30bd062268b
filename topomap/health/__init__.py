"""Checks on processes and machines: ps, doctor and watch."""
