"""A stand-in for PyTorch, with only the functions that `--follow` watches."""

from torch import accelerator, cuda  # noqa: F401


class device:
    def __init__(self, type, index=None):
        self.type, self.index = type, index
