"""OpenCL near the device: workspaces, sub-devices and transfer timing."""
