"""Starts other processes: exec, the supervisor, the pool, and claims on GPUs."""
