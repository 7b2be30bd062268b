"""Observes this process, and applies a decision to it: masks, memory, variables and pools."""
