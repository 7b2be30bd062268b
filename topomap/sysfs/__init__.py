"""One reader for each area of sysfs and procfs, all over one file-tree interface."""
