"""What a program may give where topomap takes a selector, or a whole number."""

from collections.abc import Iterable, Sequence, Set
from typing import Any, TypeGuard, cast

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import SelectorError
from topomap.model.parts import NumaNode

Selector = str | Device | PciAddress | NumaNode | Set[int]
NumbersOrSelectors = Selector | Sequence[Selector] | Iterable[int]


def is_selector(value: object) -> TypeGuard[Selector]:
    """Return whether `value` is a single selector. A set of CPU numbers counts as one."""
    if isinstance(value, str | Device | PciAddress | NumaNode | CpuSet):
        return True
    return isinstance(value, Set) and all(hasattr(member, "__index__") for member in value)


def as_text(selector: Selector) -> str:
    """Return a selector as the string that a user would type for it.

    >>> as_text({0, 1, 8}), as_text(PciAddress("41:00.0"))
    ('cpu:0-1,8', '0000:41:00.0')
    """
    if not is_selector(selector):
        raise SelectorError(f"a selector is a string such as 'cuda:0', not {selector!r}")
    if isinstance(selector, Device):
        return selector.name
    if isinstance(selector, NumaNode):
        return f"numa:{selector.id}"
    if isinstance(selector, Set) and not selector:
        raise SelectorError("the set of CPUs is empty")
    return f"cpu:{CpuSet(selector)}" if isinstance(selector, Set) else str(selector)


def numbers_or_text(given: NumbersOrSelectors) -> str | Iterable[int]:
    """Return the value of an option that takes either selectors or numbers, as text or numbers.

    Selectors that are given as objects, or in a list, become one string with commas. A string, a
    set and any other collection of numbers are returned as they are.

    >>> numbers_or_text(["gpu:0", PciAddress("41:00.0")]), numbers_or_text([0, 1])
    ('gpu:0,0000:41:00.0', [0, 1])
    """
    value: Any = given
    # The exact type is tested because a NumaNode is a tuple too.
    members = value if type(value) in (list, tuple) else [value]
    if not isinstance(value, str | Set) and members and all(map(is_selector, members)):
        return ",".join(map(as_text, members))
    return cast(str | Iterable[int], given)


def plain(value: Any) -> Any:
    """Return a NumPy integer or array as a Python int or list, and any other value unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value
