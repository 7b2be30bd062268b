"""Gathers machines that are alike, without comparing each with every other."""

from collections import Counter
from collections.abc import Hashable, Iterator

from topomap.health import facts
from topomap.health.compare import compare, memory_differs
from topomap.health.pairing import merged
from topomap.health.profile import BRIDGE, Profile


class Groups:
    """Groups of machines that are alike. `found` has each group's profile and its members.

    What a machine did not record is no difference, so no single hash can find its group.
    Instead each trait rules out the groups that are known to have another value of it.
    A set of groups is a number, with a bit for each group.
    """

    def __init__(self) -> None:
        self.found: list[tuple[Profile, list[int]]] = []
        self._knowing: dict[Hashable, int] = {}  # The groups that have any value of a trait.
        self._having: dict[tuple[Hashable, Hashable], int] = {}  # The groups with a given value.

    def add(self, profile: Profile, members: list[int]) -> None:
        """Put machines with this profile in the first group that they are like, or in a new one."""
        traits = _traits(profile)
        position = self._position_of_like(profile, traits)
        if position is None:
            position = len(self.found)
            self.found.append((profile, members))
        else:
            group_profile, group_members = self.found[position]
            group_members += members
            # Merging keeps two unlike machines from joining through a third that recorded less.
            self.found[position] = (merged(group_profile, profile), group_members)
        bit = 1 << position
        for trait, value in traits.items():
            self._knowing[trait] = self._knowing.get(trait, 0) | bit
            self._having[trait, value] = self._having.get((trait, value), 0) | bit

    def _position_of_like(self, profile: Profile, traits: dict[Hashable, Hashable]) -> int | None:
        """Return the position of the first group from which a profile does not differ."""
        candidates = (1 << len(self.found)) - 1
        for trait, value in traits.items():
            with_other_value = self._knowing.get(trait, 0) & ~self._having.get((trait, value), 0)
            candidates &= ~with_other_value
        for position in _bits(candidates):
            group_profile, _ = self.found[position]
            if _has_other_memory(group_profile, profile):
                continue
            if not compare(group_profile, profile):
                return position
        return None


def _bits(number: int) -> Iterator[int]:
    """Yield the positions of the bits that are set in a number, lowest first."""
    while number:
        lowest = number & -number
        yield lowest.bit_length() - 1
        number ^= lowest


def _has_other_memory(norm: Profile, other: Profile) -> bool:
    """Return whether any NUMA node that both machines recorded differs in size."""
    sizes = norm.memory.items()
    return any(memory_differs(size, other.memory.get(node, size)) for node, size in sizes)


def _traits(profile: Profile) -> dict[Hashable, Hashable]:
    """Return a machine's traits. Machines with different values of any trait are not alike."""
    parts = {address: part for address, part in profile.parts.items() if part.kind in profile.kinds}
    traits = dict[Hashable, Hashable](profile.layout.items())
    for kind in profile.kinds:
        addresses = frozenset(address for address, part in parts.items() if part.kind == kind)
        traits[kind] = len(addresses)
        if not profile.is_virtual and kind != BRIDGE:
            traits[kind, "addresses"] = addresses

    # Several parts of a VM can have one slot. They are paired in the order of their addresses.
    parts_in_slot: Counter[Hashable] = Counter()
    identities = {}
    for address, part in parts.items():
        slot = (part.kind, part.root, part.path, part.model, part.facts[facts.NUMA_NODE])
        parts_in_slot[slot] += 1
        identities[address] = (slot, parts_in_slot[slot])
        for fact, value in part.facts.items():
            traits[identities[address], fact] = value
        if not profile.is_virtual and part.kind != BRIDGE:
            traits[address, "node"] = part.facts[facts.NUMA_NODE]
            if part.model:
                traits[address, "model"] = part.model

    for ends, link in profile.links.items():
        if all(end in parts and parts[end].facts.get(facts.LINK) != "down" for end in ends):
            gpus = frozenset(identities[end] for end in ends)
            traits[gpus, "kind"] = link.kind
            if link.width:
                traits[gpus, "count"] = link.width
    return traits
