"""Values without I/O: CPU sets, addresses, devices, the machine and its graph."""
