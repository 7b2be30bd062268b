"""Applies placements: affinity, memory policy, exec and spawn, the pool."""
