"""ONEAPI_DEVICE_SELECTOR, which hides Level Zero's devices from SYCL and so from PyTorch."""

import re
from typing import NamedTuple

SELECTOR = "ONEAPI_DEVICE_SELECTOR"
_LEVEL_ZERO = ("*", "level_zero")  # the names of backends that include Level Zero
_TERM = r"(!?)(\*|level_zero|opencl|cuda|hip|native_cpu|offload):([a-z0-9*.,]+)"


class _Choice(NamedTuple):
    """One of the devices that a term lists. The term "!level_zero:0,1" has two choices."""

    discards: bool
    backend: str
    device: str  # a number, a type such as "gpu", or "*"


def selected(value: str, count: int) -> list[int] | None:
    """Return which of Level Zero's `count` devices a value leaves, or None if that cannot be told.

    The variable filters without reordering. If all its terms discard, they start from every device.

    >>> [selected(value, 4) for value in ("level_zero:3,1", "!*:2", "opencl:cpu", "*:0.1")]
    [[1, 3], [0, 1, 3], [], None]
    """
    choices = _parse(value)
    if choices is None:
        return None
    accepting = [choice for choice in choices if not choice.discards]
    # PyTorch uses only Level Zero. Without that, SYCL reaches the same GPUs through OpenCL.
    uses_opencl = not any(choice.backend in _LEVEL_ZERO for choice in accepting)
    kept = set() if accepting else set(range(count))
    for discards, backend, device in choices:
        is_opencl = backend == "opencl" and uses_opencl and not discards
        if backend not in _LEVEL_ZERO and not is_opencl:
            continue
        if re.fullmatch("[0-9]{1,9}", device) and not is_opencl:  # OpenCL counts CPUs too.
            numbers = {int(device)}
        elif device in ("*", "gpu"):
            numbers = set(range(count))
        elif device in ("cpu", "fpga"):
            numbers = set()
        else:
            return None
        kept = kept - numbers if discards else kept | numbers
    return sorted(number for number in kept if number < count)


def _parse(value: str) -> list[_Choice] | None:
    """Return a value's choices, or None if a term is malformed or out of order."""
    choices: list[_Choice] = []
    for term in filter(None, value.lower().split(";")):
        match = re.fullmatch(_TERM, term)
        if not match:
            return None
        sign, backend, devices = match.groups()
        discards = sign == "!"
        if choices and choices[-1].discards and not discards:  # Terms that discard must come last.
            return None
        choices += [_Choice(discards, backend, device) for device in devices.split(",")]
    return choices
