"""ONEAPI_DEVICE_SELECTOR, which hides Level Zero's devices from SYCL and so from PyTorch."""

import re

SELECTOR = "ONEAPI_DEVICE_SELECTOR"
_TERM = r"(!?)(\*|level_zero|opencl|cuda|hip|native_cpu|offload):([a-z0-9*.,]+)"


def selected(value: str, count: int) -> list[int] | None:
    """Which of Level Zero's devices a value leaves, or None if that cannot be told.

    It filters without reordering. Terms that discard come last, and alone they start from all.

    >>> [selected(value, 4) for value in ("level_zero:3,1", "!*:2", "opencl:cpu", "*:0.1")]
    [[1, 3], [0, 1, 3], [], None]
    """
    terms = [re.fullmatch(_TERM, term) for term in value.lower().split(";") if term]
    words = [(t[1], t[2], word) for t in terms if t for word in t[3].split(",")]
    signs = [sign for sign, _, _ in words]
    if None in terms or signs != sorted(signs):
        return None
    # PyTorch uses only Level Zero. Without that, SYCL reaches the same GPUs through OpenCL.
    uses_opencl = not any(not sign and name in ("*", "level_zero") for sign, name, _ in words)
    kept = set(range(count) if all(signs) else ())
    for sign, backend, word in words:
        is_opencl = backend == "opencl" and uses_opencl and not sign
        if backend not in ("*", "level_zero") and not is_opencl:
            continue
        if re.fullmatch("[0-9]{1,9}", word) and not is_opencl:  # OpenCL counts CPUs too.
            numbers = {int(word)}
        elif word in ("*", "gpu", "cpu", "fpga"):
            numbers = set(range(count) if word in ("*", "gpu") else ())
        else:
            return None
        kept = kept - numbers if sign else kept | numbers
    return sorted(number for number in kept if number < count)
