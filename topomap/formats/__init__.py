"""Files that describe a machine: archives, recordings, hwloc and NCCL XML, overrides."""
