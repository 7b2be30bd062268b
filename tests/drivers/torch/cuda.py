import os

masks = []  # the caller's, at each call


def _lazy_init():
    """Whatever first uses a GPU calls this."""


def set_device(device):
    masks.append(sorted(os.sched_getaffinity(0)))
    if device not in (None, -1):
        _lazy_init()
