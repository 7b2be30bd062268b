"""Running jobs: whether they are near their GPUs, and moving those that are not."""
