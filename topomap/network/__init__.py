"""Which NICs each worker gets, and what their libraries are told."""
