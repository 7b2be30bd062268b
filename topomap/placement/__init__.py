"""Which cores, memory and GPUs each worker gets. It changes nothing."""
