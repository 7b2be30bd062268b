"""Sets of CPUs, written as selectors that are added, removed and intersected from left to right."""

import operator
import re
from collections.abc import Callable, Iterable

from topomap.discovery.selectors.forms import targets
from topomap.discovery.topology import Topology
from topomap.model.arguments import NumbersOrSelectors, Selector, numbers_or_text
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device, nearest_cpus
from topomap.model.errors import ParseError, SelectorError, quoted

_OPERATORS = {"~": operator.sub, "x": operator.and_, "^": operator.xor}


def evaluate(machine: Topology, words: Iterable[Selector]) -> tuple[CpuSet, list[Device]]:
    """Return the CPUs that the words come to, and every device that they name."""
    cpus = CpuSet()
    named = []
    for word in words:
        combine, selector = _split_operator(machine, word)
        found = targets(machine, selector)
        near = CpuSet().union(*(nearest_cpus(device, machine.numa_nodes) for device in found))
        cpus = combine(cpus, near)
        named += found
    return cpus, named


def _split_operator(
    machine: Topology, word: Selector
) -> tuple[Callable[[CpuSet, CpuSet], CpuSet], Selector]:
    """Return the operation that a word's first character asks for, and the selector after it."""
    text = word.strip() if isinstance(word, str) else ""
    sign = text[:1].lower()
    is_interface = sign == "x" and any(  # An interface's name may start with an x.
        text.lower() == entry.name.lower() for entry in machine.hardware.kernel_names
    )
    if sign in _OPERATORS and not is_interface:
        return _OPERATORS[sign], text[1:]
    return operator.or_, word


def cpu_set(machine: Topology, given: NumbersOrSelectors) -> CpuSet:
    """Return the CPUs of an option that takes numbers, a CPU list, or the words of `cpus`."""
    text = numbers_or_text(given)
    if not isinstance(text, str):
        return CpuSet(text)
    try:  # A plain list may hold spaces, and absent CPUs.
        return CpuSet(text)
    except ParseError as error:
        as_list = error
    try:
        return evaluate(machine, [_unambiguous(machine, word) for word in text.split()])[0]
    except SelectorError as error:
        is_list = re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text)
        cause = as_list if is_list else error
        raise ParseError(f"{quoted(text)} is not a CPU list such as 0-3,8, and {cause}") from None


def _unambiguous(machine: Topology, word: str) -> str:
    """Put `cpu:` before numbers that are no selector as they stand, such as a lone 3."""
    if as_cpus := re.fullmatch(r"([~xX^]?)([0-9-]+(?:,.*)?)", word):
        try:
            evaluate(machine, [word])
        except SelectorError:
            return f"{as_cpus[1]}cpu:{as_cpus[2]}"
    return word
