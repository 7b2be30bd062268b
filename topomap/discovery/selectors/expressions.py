"""Sets of CPUs, written as selectors that are added, removed and intersected from left to right."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from topomap.discovery.selectors.forms import targets
from topomap.model.arguments import NumbersOrSelectors, Selector, numbers_or_text
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device, nearest_cpus
from topomap.model.errors import ParseError, SelectorError, quoted

if TYPE_CHECKING:
    from topomap.discovery.machine import Machine

_OPERATORS = {"~": operator.sub, "x": operator.and_, "^": operator.xor}


def evaluate(machine: Machine, words: Iterable[Selector]) -> tuple[CpuSet, list[Device]]:
    """The CPUs, and all that was named."""
    cpus, named = CpuSet(), []
    for word in words:
        text = word.strip() if isinstance(word, str) else ""
        sign = text[:1].lower()
        # An interface's name may start with an x.
        if sign == "x" and any(
            text.lower() == n.name.lower() for n in machine.hardware.kernel_names
        ):
            sign = ""
        found = targets(machine, text[1:] if sign in _OPERATORS else word)
        near = CpuSet().union(*(nearest_cpus(d, machine.numa_nodes) for d in found))
        cpus = _OPERATORS.get(sign, operator.or_)(cpus, near)
        named += found
    return cpus, named


def cpu_set(machine: Machine, given: NumbersOrSelectors) -> CpuSet:
    """For an option that can only mean CPUs: numbers, a list, or the words that `cpus` takes."""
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


def _unambiguous(machine: Machine, word: str) -> str:
    """Numbers that are no selector as they stand, such as a lone 3, are CPUs here."""
    if as_cpus := re.fullmatch(r"([~xX^]?)([0-9-]+(?:,.*)?)", word):
        try:
            evaluate(machine, [word])
        except SelectorError:
            return f"{as_cpus[1]}cpu:{as_cpus[2]}"
    return word
