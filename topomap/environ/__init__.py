"""What the environment says: launchers, saved state, site defaults, and OpenMP's variables."""
