"""What a program may give where topomap takes a selector, or a whole number."""

from collections.abc import Iterable, Sequence, Set
from typing import Any, TypeGuard

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import SelectorError
from topomap.model.parts import NumaNode

Selector = str | Device | PciAddress | NumaNode | Set[int]
NumbersOrSelectors = Selector | Sequence[Selector] | Iterable[int]


def is_selector(value: object) -> TypeGuard[Selector]:
    """Whether it is one selector, and not a collection of them."""
    if isinstance(value, str | Device | PciAddress | NumaNode | CpuSet):
        return True
    return isinstance(value, Set) and all(hasattr(each, "__index__") for each in value)


def as_text(selector: Selector) -> str:
    """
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
    """For an option that takes selectors, or else numbers: any objects in it become selectors."""
    value: Any = given
    members = value if type(value) in (list, tuple) else [value]
    names_parts = not isinstance(value, str | Set) and members and all(map(is_selector, members))
    return ",".join(map(as_text, members)) if names_parts else value


def plain(value: Any) -> Any:
    """With NumPy's integers and arrays as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value
