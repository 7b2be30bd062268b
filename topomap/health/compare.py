"""How one machine differs from another, with one line for each cause."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from topomap.health import facts
from topomap.health.facts import Fact, Facts, Fault
from topomap.health.pairing import Pairs, pair, slots
from topomap.health.profile import BRIDGE, GPU, MAIN, OTHER, Part, Profile
from topomap.model.address import PciAddress
from topomap.model.errors import listing

_UNBOUND = ("none", "vfio-pci")
_LINK_KINDS = {"nvlink": "NVLink", "xgmi": "xGMI", "none": "none"}


class Change(NamedTuple):
    what: str  # A part has the address that it has now, unless it is lost.
    expected: str
    found: str
    is_fault: bool = True  # hardware is lost or degraded, or the layout has changed
    cards: tuple[PciAddress, ...] = ()  # those affected, by their addresses in the norm


def compare(norm: Profile, other: Profile) -> list[Change]:
    layout = _differing(norm.layout, other.layout)
    same_nodes = facts.NODES not in layout
    pairs, (our_slots, their_slots) = pair(norm, other), slots(norm, other)
    absent = [
        *_absent(norm, other, set(pairs), is_lost=True),
        *_absent(other, norm, set(pairs.values()), is_lost=False),
    ]
    # A part that comes or goes can renumber the buses after it, and a VM has numbers of its own.
    may_renumber = bool(absent) or (norm.is_virtual and other.is_virtual)
    moved, renumbered = list[PciAddress](), list[PciAddress]()
    for ours, theirs in ((a, b) for a, b in pairs.items() if a != b):
        nodes = norm.parts[ours].facts[facts.NUMA_NODE], other.parts[theirs].facts[facts.NUMA_NODE]
        if our_slots[ours] != their_slots[theirs] or (nodes[0] != nodes[1] and not may_renumber):
            moved.append(ours)
        elif not may_renumber:
            renumbered.append(ours)
    addresses = [*_addresses(norm, pairs, moved, True), *_addresses(norm, pairs, renumbered, False)]
    reached = _reached(norm, other, pairs)
    return [
        *_layout(norm, other, layout),
        *_memory(norm, other, same_nodes and facts.BARE_NODES not in layout),
        *absent,
        *(addresses if same_nodes else ()),  # new nodes bring new bus numbers
        *_facts(norm, other, reached, set(moved) if same_nodes else set(pairs)),
        *_links(norm, other, {a: b for a, b in reached.items() if not _is_down(other, b)}),
    ]


def not_compared(norm: Profile, other: Profile) -> dict[str, tuple[PciAddress, ...]]:
    """What the norm shows and the other machine does not, with the cards that it concerns."""
    lacking: dict[str, list[PciAddress]] = {
        str(fact): [] for fact in norm.layout if fact not in other.layout
    }
    if norm.memory and not other.memory:
        lacking["memory"] = []
    lacking |= {f"{kind}s": [] for kind in norm.kinds if kind not in other.kinds}
    pairs = {a: b for a, b in pair(norm, other).items() if not _is_down(other, b)}
    linked = {end for ends, (kind, _) in norm.links.items() if kind != "none" for end in ends}
    known = {end for ends in other.links for end in ends}
    for address, theirs in pairs.items():
        ours, found = norm.parts[address].facts, other.parts[theirs].facts
        names = [] if _differing(ours, found) else [str(fact) for fact in ours if fact not in found]
        for name in names + ["direct links"] * (address in linked and theirs not in known):
            lacking.setdefault(name, []).append(address)
    return {name: _cards(norm, addresses) for name, addresses in lacking.items()}


def memory_differs(one: int, two: int) -> bool:
    """Firmware and the kernel reserve a varying amount of memory, but less than a DIMM."""
    return abs(one - two) > min(max(0.025 * one, 128 << 20), 12 << 30)


def _is_down(profile: Profile, address: PciAddress) -> bool:
    return profile.parts[address].facts.get(facts.LINK) == "down"


def _reached(norm: Profile, other: Profile, pairs: Pairs) -> Pairs:
    """Leave out what is behind a link that has gone down."""
    down = [a for a, b in pairs.items() if _is_down(other, b) and not _is_down(norm, a)]
    behind = {address for top in down for address in _below(norm, top)[1:]}
    return {ours: theirs for ours, theirs in pairs.items() if ours not in behind}


def _differing(norm: Facts, other: Facts) -> list[Fact]:
    return [fact for fact, value in norm.items() if other.get(fact, value) != value]


def _unexplained(changed: Sequence[Fact]) -> list[Fact]:
    return [fact for fact in changed if not any(fact in cause.explains for cause in changed)]


def _layout(norm: Profile, other: Profile, changed: Sequence[Fact]) -> Iterator[Change]:
    """The first CPU count stands for the others, except SMT, which no other count decides."""
    counts = [fact for fact in changed if fact.is_cpu_count]
    counts = [fact for fact in counts if fact in (counts[0], facts.SMT)]
    nodes = [fact for fact in _unexplained(changed) if not fact.is_cpu_count]
    for fact in (*counts, *nodes):
        expected, found = norm.layout[fact], other.layout[fact]
        is_fault = _is_fault(norm, None, fact, expected, found)
        yield Change(str(fact), str(expected), str(found), is_fault)


def _memory(norm: Profile, other: Profile, same_nodes: bool) -> Iterator[Change]:
    def line(what: str, one: int, two: int) -> Change:
        expected, found = (f"{n / 2**30:.{0 if n >> 36 else 2}f} GiB" for n in (one, two))
        return Change(what, expected, found, two < one)

    ours, theirs = norm.memory, other.memory
    common = [node for node in ours if same_nodes and node in theirs]
    nodes = [node for node in common if memory_differs(ours[node], theirs[node])]
    totals = sum(ours.values()), sum(theirs.values())
    if ours and theirs and len(nodes) != 1 and memory_differs(*totals):
        yield line("memory", *totals)
    else:
        yield from (line(f"memory of NUMA node {n}", ours[n], theirs[n]) for n in nodes)


def _below(profile: Profile, top: PciAddress) -> list[PciAddress]:
    """A part, and all that hangs from it."""
    found = [top]
    for address in found:
        found += [
            a for a, part in profile.parts.items() if part.parent == address and a not in found
        ]
    return found


def _cards(profile: Profile, addresses: Sequence[PciAddress]) -> tuple[PciAddress, ...]:
    every = (below for address in addresses for below in _below(profile, address))
    return tuple(dict.fromkeys(a for a in every if a in profile.names))


def _absent(
    has: Profile, lacks: Profile, paired: set[PciAddress], *, is_lost: bool
) -> Iterator[Change]:
    """One line covers a switch and the parts behind it, or all the functions of a card."""
    kinds = set(has.kinds).intersection(lacks.kinds)
    gone = {a for a, part in has.parts.items() if part.kind in kinds and a not in paired}
    causes: dict[PciAddress, list[PciAddress]] = {}
    for address in sorted(gone):
        top = address
        for _ in range(64):
            first = PciAddress.of(top.domain, top.bus, top.device, 0)
            above = (a for a in (has.parts[top].parent, first) if a and a in gone and a != top)
            top = next(above, top)
        causes.setdefault(top, []).append(address)
    for top, members in causes.items():
        main = [a for a in members if has.parts[a].kind in MAIN]
        what = f"{top} {has.parts[top].kind}"
        if has.parts[top].kind == BRIDGE and main:
            what += f", with {listing([f'{has.parts[a].kind} {a}' for a in main], 6)}"
        counted = (*MAIN, OTHER) if is_lost else (GPU,)
        is_fault = any(has.parts[a].kind in counted for a in members)
        states = ("present", "missing") if is_lost else ("absent", "added")
        yield Change(what, *states, is_fault, _cards(has, members) if is_lost else ())


def _addresses(
    norm: Profile, pairs: Pairs, moved: Sequence[PciAddress], has_new_slot: bool
) -> Iterator[Change]:
    main = [address for address in moved if norm.parts[address].kind in MAIN]
    if shown := main or [address for address in moved if norm.parts[address].kind != BRIDGE]:
        what = (
            f"address of {norm.parts[shown[0]].kind}"
            if len(shown) == 1
            else f"addresses of {len(shown)} devices"
        )
        before, after = (listing(list(map(str, a)), 3) for a in (shown, [pairs[a] for a in shown]))
        after += "" if has_new_slot else ", in the same slot" + "s" * (len(shown) > 1)
        yield Change(what, before, after, has_new_slot and bool(main), _cards(norm, main))


def _facts(
    norm: Profile, other: Profile, pairs: Pairs, elsewhere: set[PciAddress]
) -> Iterator[Change]:
    """The NUMA node of a part in `elsewhere` gets no line, because its cause already has one."""
    settings: dict[Fact, list[PciAddress]] = {}
    for address, theirs in pairs.items():
        ours, found = norm.parts[address], other.parts[theirs]
        changed = _unexplained(_differing(ours.facts, found.facts))
        lines = [
            _fact(norm, address, theirs, f, found.facts[f]) for f in changed if not f.is_setting
        ]
        if ours.model and found.model and ours.model != found.model:
            what, is_gpu = f"{theirs} {ours.kind} model", ours.kind == GPU
            yield Change(what, ours.model, found.model, is_gpu, _cards(norm, [address]))
            yield from (line for line in lines if line.is_fault and not is_gpu)
            continue
        yield from lines
        for fact in changed:
            if fact.is_setting and not (fact == facts.NUMA_NODE and address in elsewhere):
                settings.setdefault(fact, []).append(address)
    for fact, addresses in settings.items():
        own = {address: pairs[address] for address in addresses}
        is_count = fact == facts.COMPUTE_DRIVER
        yield _driven(norm, other, own) if is_count else _setting(norm, other, fact, own)


def _driven(norm: Profile, other: Profile, pairs: Pairs) -> Change:
    """For the GPUs that the compute driver has on only one of the machines."""

    def count(parts: Iterable[Part]) -> int:
        return sum(p.kind == GPU and p.facts.get(facts.COMPUTE_DRIVER) != "missing" for p in parts)

    lost = {
        a: b for a, b in pairs.items() if norm.parts[a].facts[facts.COMPUTE_DRIVER] == "present"
    }
    found = str(count(other.parts.values()))
    if lost:
        drivers = {other.parts[b].facts.get(facts.DRIVER) for b in lost.values()}
        drivers -= {None, *(norm.parts[a].facts.get(facts.DRIVER) for a in lost)}
        found += f", without {listing(list(map(str, lost.values())), 2)}"
        found += f", bound to {listing(sorted(map(str, drivers)))}" if drivers else ""
    expected, cards = str(count(norm.parts.values())), _cards(norm, list(lost or pairs))
    return Change("GPUs in the compute driver", expected, found, bool(lost), cards)


def _fact(
    norm: Profile, address: PciAddress, now: PciAddress, fact: Fact, found: str | float
) -> Change:
    expected = norm.parts[address].facts[fact]
    before, after = (v if isinstance(v, str) else f"{v:g}{fact.unit}" for v in (expected, found))
    is_fault = _is_fault(norm, address, fact, expected, found)
    return Change(f"{now} {fact}", before, after, is_fault, _cards(norm, [address]))


def _setting(norm: Profile, other: Profile, fact: Fact, pairs: Pairs) -> Change:
    """One line for a setting. It names only the GPUs, NICs and drives, if any are affected."""
    addresses = [a for a in pairs if norm.parts[a].kind in MAIN] or list(pairs)
    expected = {a: norm.parts[a].facts[fact] for a in addresses}
    found = {a: other.parts[pairs[a]].facts[fact] for a in addresses}
    before, after = (
        listing(list(dict.fromkeys(map(str, each.values()))), 4) for each in (expected, found)
    )
    what = f"{listing([str(pairs[a]) for a in addresses], 3)} {fact}"
    is_fault = any(_is_fault(norm, a, fact, expected[a], found[a]) for a in addresses)
    return Change(what, before, after, is_fault, _cards(norm, addresses))


def _is_fault(
    norm: Profile, address: PciAddress | None, fact: Fact, expected: str | float, found: str | float
) -> bool:
    """`address` is None for a fact of the layout."""
    if isinstance(expected, str) or isinstance(found, str):
        is_worse = found not in ("up", "present")
    else:
        is_worse = found < expected
    kind = norm.parts[address].kind if address else None
    used_ports = [port for adapter, port in norm.used_ports if adapter == address]
    match fact.fault:
        case Fault.NEVER:
            return False
        case Fault.ALWAYS:
            return True
        case Fault.WORSE:
            return is_worse
        case Fault.WORSE_ON_USED_PORT:
            return is_worse and fact.port in used_ports
        case Fault.WORSE_ON_USED_RDMA_ADAPTER:
            return is_worse and any(used_ports)  # a plain interface has the port None
        case Fault.ON_MAIN_DEVICE:
            return kind in MAIN
        case Fault.UNBOUND:
            return found in _UNBOUND and (kind in (GPU, OTHER) or bool(used_ports))


def _links(norm: Profile, other: Profile, pairs: Pairs) -> Iterator[Change]:
    """Changes are grouped by GPU, because a lost link to a switch shows in all the GPU's pairs."""
    changed = {}
    for ends, (kind, count) in norm.links.items():
        first, second = sorted(pairs.get(end, end) for end in ends)
        found = other.links.get((first, second)) if all(end in pairs for end in ends) else None
        if found and (found[0] != kind or (count and found[1] and count != found[1])):
            changed[ends] = (kind, count), found
    count = sum(kind != "none" for kind, _ in norm.links.values())
    is_all = len(changed) >= max(count, 2) and len(set(changed.values())) == 1
    while changed:
        uses = Counter((end, change) for ends, change in changed.items() for end in ends)
        (((gpu, (before, after)), most),) = uses.most_common(1)
        own = [e for e in changed if is_all or (gpu in e and changed[e] == (before, after))]
        gpus = [gpu] if most > 1 and not is_all else sorted({end for e in own for end in e})
        where = "all GPUs'" if is_all else " to ".join(str(pairs[gpu]) for gpu in gpus)
        kind = _LINK_KINDS[after[0] if before[0] == "none" else before[0]]
        counts = [str(n) if n else "none" if k == "none" else "some" for k, n in (before, after)]
        is_fault = after[0] == "none" or (after[1] or 0) < (before[1] or 0)
        yield Change(f"{where} {kind} links", counts[0], counts[1], is_fault, _cards(norm, gpus))
        changed = {ends: values for ends, values in changed.items() if ends not in own}
