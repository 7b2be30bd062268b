"""Times a job with and without pinning. The folder is not `trial`, which is the function's name."""
