"""What to do to a process, or to the workers that it starts. It changes nothing."""
