"""Which part of one machine is which part of another."""

from collections.abc import Callable, Hashable, Mapping

from topomap.health.facts import NUMA_NODE
from topomap.health.profile import BRIDGE, BUILT_IN, Part, Profile
from topomap.model.address import PciAddress

Pairs = Mapping[PciAddress, PciAddress]  # the norm's parts, and the other machine's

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
    """Where each machine's parts are plugged in, in terms that outlast a renumbering of buses.

    Firmware may renumber the roots too, but keeps their order. It may hide those without slots.
    """
    roots = [
        sorted({p.root for p in each.parts.values() if p.kind != BUILT_IN}) for each in profiles
    ]
    lists_all = all(BRIDGE in each.kinds and not each.is_virtual for each in profiles)
    by_order = lists_all and len(set(map(len, roots))) == 1
    orders = [{root: n for n, root in enumerate(own)} for own in roots]
    return [
        {a: (order.get(p.root) if by_order else p.root, p.path) for a, p in each.parts.items()}
        for each, order in zip(profiles, orders, strict=True)
    ]


def pair(norm: Profile, other: Profile) -> Pairs:
    kinds = set(norm.kinds).intersection(other.kinds)
    ours, theirs = ({a: p for a, p in m.parts.items() if p.kind in kinds} for m in (norm, other))
    pairs, (our_slots, their_slots) = {}, slots(norm, other)
    for likeness in _LIKENESSES:
        spare: dict[Hashable, list[PciAddress]] = {}
        for address, part in theirs.items():
            key = part.kind, likeness(address, part, their_slots[address])
            spare.setdefault(key, []).append(address)
        for address, part in list(ours.items()):
            if alike := spare.get((part.kind, likeness(address, part, our_slots[address]))):
                pairs[address] = alike.pop(0)
                del ours[address], theirs[pairs[address]]
    return dict(sorted(pairs.items()))


def merged(one: Profile, other: Profile) -> Profile:
    """Of two profiles that are alike, `one` with the facts that only `other` recorded."""
    ours = {theirs: address for address, theirs in pair(one, other).items()}
    parts = dict(one.parts)
    for address, part in other.parts.items():
        own = parts.get(key := ours.get(address, address), part)
        parts[key] = own._replace(facts=part.facts | own.facts)
    links = {(ours.get(a, a), ours.get(b, b)): link for (a, b), link in other.links.items()}
    return one._replace(
        layout=other.layout | one.layout,
        memory=one.memory or other.memory,
        kinds=tuple(dict.fromkeys(one.kinds + other.kinds)),
        parts=parts,
        links=links | one.links,
        names=other.names | one.names,
    )
