"""ONEAPI_DEVICE_SELECTOR, which hides Level Zero's devices from SYCL and so from PyTorch."""

import re

SELECTOR = "ONEAPI_DEVICE_SELECTOR"
_TERM = re.compile(r"(!?)(\*|level_zero|opencl|cuda|hip|native_cpu|offload):([\w*.,]+)", re.ASCII)


def selected(value: str, count: int) -> list[int] | None:
    """Which of Level Zero's devices a value leaves, or None if that cannot be told.

    It filters without reordering, and a term that discards wins wherever it stands.

    >>> [selected(value, 4) for value in ("level_zero:3,1", "!*:2", "opencl:cpu", "*:0.1")]
    [[1, 3], [0, 1, 3], [0, 1, 2, 3], None]
    """
    terms = [_TERM.fullmatch(term) for term in value.lower().split(";") if term]
    every = set(range(count))
    accepted, discarded = list[set[int]](), set[int]()
    has_opencl_numbers = False
    for term in terms:
        if not term:
            return None
        has_opencl_numbers |= term[2] == "opencl" and bool(re.search("[0-9]", term[3]))
        for word in term[3].split(",") if term[2] in ("*", "level_zero") else ():
            if not re.fullmatch(r"\*|gpu|cpu|fpga|[0-9]{1,9}", word):  # such as a sub-device
                return None
            numbers = {int(word)} if word.isdecimal() else every if word in ("*", "gpu") else None
            if numbers is not None and term[1]:
                discarded |= numbers
            elif numbers is not None:
                accepted.append(numbers)
    if has_opencl_numbers and not accepted:  # OpenCL's numbers count its other devices too.
        return None
    # A value that asks for no device of Level Zero's says nothing of its numbers.
    return sorted(every.intersection(set().union(*accepted) if accepted else every) - discarded)
