"""Which part of one machine is which part of another."""

from collections.abc import Callable, Hashable, Mapping

from topomap.health.facts import NUMA_NODE
from topomap.health.profile import BRIDGE, BUILT_IN, Part, Profile
from topomap.model.address import PciAddress

Pairs = Mapping[PciAddress, PciAddress]  # From each of the norm's parts to the other machine's.

# What two parts of one kind must share, from the surest to the least sure.
_LIKENESSES: tuple[Callable[[PciAddress, Part, Hashable], Hashable], ...] = (
    lambda address, part, slot: (part.model, slot, part.facts[NUMA_NODE], address),
    lambda address, part, slot: (part.model, slot, part.facts[NUMA_NODE]),
    lambda address, part, slot: (part.model, address),
    lambda address, part, slot: (part.model, part.facts[NUMA_NODE]),
    lambda address, part, slot: part.model,
    lambda address, part, slot: address,
)


def slots(*profiles: Profile) -> list[dict[PciAddress, Hashable]]:
    """Return where each machine's parts are plugged in, in terms that outlast new bus numbers.

    Firmware may renumber the roots too, but keeps their order. It may hide those without slots.
    So a root goes by its position if all the machines list equally many, and else by its name.
    """
    roots = [
        sorted({part.root for part in profile.parts.values() if part.kind != BUILT_IN})
        for profile in profiles
    ]
    list_all_roots = all(BRIDGE in p.kinds and not p.is_virtual for p in profiles)
    by_position = list_all_roots and len(set(map(len, roots))) == 1
    all_slots = []
    for profile, own_roots in zip(profiles, roots, strict=True):
        positions = {root: position for position, root in enumerate(own_roots)}
        own_slots: dict[PciAddress, Hashable] = {}
        for address, part in profile.parts.items():
            root = positions.get(part.root) if by_position else part.root
            own_slots[address] = (root, part.path)
        all_slots.append(own_slots)
    return all_slots


def pair(norm: Profile, other: Profile) -> Pairs:
    """Return the counterpart on the other machine of each of the norm's parts that has one."""
    kinds = set(norm.kinds).intersection(other.kinds)
    norm_left = {address: part for address, part in norm.parts.items() if part.kind in kinds}
    other_left = {address: part for address, part in other.parts.items() if part.kind in kinds}
    norm_slots, other_slots = slots(norm, other)
    pairs = {}
    for likeness in _LIKENESSES:
        candidates: dict[Hashable, list[PciAddress]] = {}
        for address, part in other_left.items():
            key = (part.kind, likeness(address, part, other_slots[address]))
            candidates.setdefault(key, []).append(address)
        for address, part in list(norm_left.items()):
            key = (part.kind, likeness(address, part, norm_slots[address]))
            if alike := candidates.get(key):
                pairs[address] = alike.pop(0)
                del norm_left[address]
                del other_left[pairs[address]]
    return dict(sorted(pairs.items()))


def merged(base: Profile, other: Profile) -> Profile:
    """Return `base`, with the facts added that only `other` recorded. The two must be alike."""
    base_addresses = {theirs: ours for ours, theirs in pair(base, other).items()}

    def in_base(address: PciAddress) -> PciAddress:
        return base_addresses.get(address, address)

    parts = dict(base.parts)
    for address, part in other.parts.items():
        known = parts.get(in_base(address), part)
        parts[in_base(address)] = known._replace(facts=part.facts | known.facts)
    links = {(in_base(a), in_base(b)): link for (a, b), link in other.links.items()}
    return base._replace(
        layout=other.layout | base.layout,
        memory=base.memory or other.memory,
        kinds=tuple(dict.fromkeys(base.kinds + other.kinds)),
        parts=parts,
        links=links | base.links,
        names=other.names | base.names,
    )
