"""What the GPU drivers say, asked in a child process, and what their answers mean."""
