"""Accelerators whose PCI class does not say what they are."""

CLASSES = (0x0000, 0x0880, 0xFF00)  # unclassified, a system peripheral, and unassigned
MODELS = {
    0x1D0F: (0x7164, 0x7264, 0x7364),  # Amazon's Trainium and Inferentia 2
    0x1AE0: (0x0027, 0x005E, 0x0062, 0x0063, 0x006F, 0x0076),  # Google's TPUs
}
