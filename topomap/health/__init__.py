"""Machines: what is wrong with one, how several differ, and what comes and goes."""
