"""Gathers machines that are alike, without comparing each with every other."""

from collections import Counter
from collections.abc import Hashable, Iterator

from topomap.health import facts
from topomap.health.compare import compare, memory_differs
from topomap.health.pairing import merged
from topomap.health.profile import BRIDGE, Profile


class Groups:
    """What a machine did not record is no difference, so no single hash can find its group.

    Instead each trait rules out the groups that are known to have another value of it.
    A set of groups is a number, with a bit for each.
    """

    def __init__(self) -> None:
        self.found: list[tuple[Profile, list[int]]] = []
        self._knowing: dict[Hashable, int] = {}
        self._having: dict[tuple[Hashable, Hashable], int] = {}

    def add(self, one: Profile, members: list[int]) -> None:
        """Join the first group that it is like, or start a new one."""
        traits, left = _traits(one), (1 << len(self.found)) - 1
        for trait in traits.items():
            left &= ~self._knowing.get(trait[0], 0) | self._having.get(trait, 0)
        for position in _bits(left):
            theirs, others = self.found[position]
            if not _has_other_memory(theirs, one) and not compare(theirs, one):
                others += members
                # Merging keeps two unlike machines from joining through a third that recorded less.
                self.found[position] = merged(theirs, one), others
                break
        else:
            position = len(self.found)
            self.found.append((one, members))
        for trait in traits.items():
            self._knowing[trait[0]] = self._knowing.get(trait[0], 0) | 1 << position
            self._having[trait] = self._having.get(trait, 0) | 1 << position


def _bits(number: int) -> Iterator[int]:
    while number:
        yield (number & -number).bit_length() - 1
        number &= number - 1


def _has_other_memory(one: Profile, other: Profile) -> bool:
    return any(memory_differs(size, other.memory.get(n, size)) for n, size in one.memory.items())


def _traits(one: Profile) -> dict[Hashable, Hashable]:
    """Two machines that have different values of any trait are not alike."""
    parts = {address: part for address, part in one.parts.items() if part.kind in one.kinds}
    traits = dict[Hashable, Hashable](one.layout.items())
    for kind in one.kinds:
        addresses = frozenset(address for address, part in parts.items() if part.kind == kind)
        traits[kind] = len(addresses)
        if not one.is_virtual and kind != BRIDGE:
            traits[kind, "addresses"] = addresses
    # Several parts of a VM can have one slot. They are paired in the order of their addresses.
    seen, slots = Counter[Hashable](), {}
    for address, part in parts.items():
        slot = part.kind, part.root, part.path, part.model, part.facts[facts.NUMA_NODE]
        seen[slot] += 1
        slots[address] = slot, seen[slot]
        traits |= {(slots[address], fact): value for fact, value in part.facts.items()}
        if not one.is_virtual and part.kind != BRIDGE:
            traits[address, "node"] = part.facts[facts.NUMA_NODE]
            traits |= {(address, "model"): part.model} if part.model else {}
    for ends, (kind, count) in one.links.items():
        if all(end in parts and parts[end].facts.get(facts.LINK) != "down" for end in ends):
            pair = frozenset(slots[end] for end in ends)
            traits |= {(pair, "kind"): kind} | ({(pair, "count"): count} if count else {})
    return traits
