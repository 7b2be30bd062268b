"""How one machine differs from another, with one line for each cause."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from topomap.health import facts
from topomap.health.facts import Fact, Facts, Fault
from topomap.health.pairing import Pairs, pair, slots
from topomap.health.profile import BRIDGE, GPU, MAIN, OTHER, DirectLink, Ends, Profile
from topomap.model.address import PciAddress
from topomap.model.errors import listing

_UNBOUND = ("none", "vfio-pci")
_LINK_KINDS = {"nvlink": "NVLink", "xgmi": "xGMI", "none": "none"}
_DEEPEST = 64  # A damaged recording may have a circle of parents, so walks upwards have a limit.


class Change(NamedTuple):
    """One way in which a machine differs from the norm."""

    what: str  # A part is named by the address that it has now, unless it is lost.
    expected: str
    found: str
    is_fault: bool = True  # Hardware is lost or degraded, or the layout has changed.
    cards: tuple[PciAddress, ...] = ()  # The affected cards, by their addresses in the norm.


def compare(norm: Profile, other: Profile) -> list[Change]:
    """Return how `other` differs from `norm`. What only one of them recorded is no difference."""
    changed_layout = _differing(norm.layout, other.layout)
    same_nodes = facts.NODES not in changed_layout
    pairs = pair(norm, other)
    lost_or_added = [
        *_unpaired_changes(norm, other, set(pairs), is_lost=True),
        *_unpaired_changes(other, norm, set(pairs.values()), is_lost=False),
    ]
    # A part that comes or goes can renumber the buses after it, and a VM has numbers of its own.
    may_renumber = bool(lost_or_added) or (norm.is_virtual and other.is_virtual)
    moved, renumbered = _readdressed(norm, other, pairs, may_renumber)
    reachable = _reachable(norm, other, pairs)

    changes = list(_layout_changes(norm, other, changed_layout))
    changes += _memory_changes(norm, other, same_nodes and facts.BARE_NODES not in changed_layout)
    changes += lost_or_added
    if same_nodes:  # New nodes bring new bus numbers, which need no lines of their own.
        changes += _address_changes(norm, pairs, moved, has_new_slot=True)
        changes += _address_changes(norm, pairs, renumbered, has_new_slot=False)
    changes += _fact_changes(norm, other, reachable, set(moved) if same_nodes else set(pairs))
    changes += _link_changes(norm, other, _still_up(other, reachable))
    return changes


def not_compared(norm: Profile, other: Profile) -> dict[str, tuple[PciAddress, ...]]:
    """Return what the norm shows and the other machine does not, each with the cards concerned."""
    lacking: dict[str, list[PciAddress]] = {
        str(fact): [] for fact in norm.layout if fact not in other.layout
    }
    if norm.memory and not other.memory:
        lacking["memory"] = []
    lacking |= {f"{kind}s": [] for kind in norm.kinds if kind not in other.kinds}
    linked = {end for ends, link in norm.links.items() if link.kind != "none" for end in ends}
    with_known_links = {end for ends in other.links for end in ends}
    for address, now in _still_up(other, pair(norm, other)).items():
        expected = norm.parts[address].facts
        found = other.parts[now].facts
        names = []
        if not _differing(expected, found):
            names += [str(fact) for fact in expected if fact not in found]
        if address in linked and now not in with_known_links:
            names.append("direct links")
        for name in names:
            lacking.setdefault(name, []).append(address)
    return {name: _cards(norm, addresses) for name, addresses in lacking.items()}


def memory_differs(expected: int, found: int) -> bool:
    """Return whether two sizes in bytes differ by more than chance.

    Firmware and the kernel reserve a varying amount of memory, but less than a DIMM.
    """
    tolerance = min(max(0.025 * expected, 128 << 20), 12 << 30)
    return abs(expected - found) > tolerance


def _readdressed(
    norm: Profile, other: Profile, pairs: Pairs, may_renumber: bool
) -> tuple[list[PciAddress], list[PciAddress]]:
    """Return the parts that have moved to another slot, and those that only have a new address.

    If the buses `may_renumber`, a new address or node in the same slot is expected, and left out.
    """
    norm_slots, other_slots = slots(norm, other)
    moved = []
    renumbered = []
    for address, now in pairs.items():
        if address == now:
            continue
        old_node = norm.parts[address].facts[facts.NUMA_NODE]
        new_node = other.parts[now].facts[facts.NUMA_NODE]
        if norm_slots[address] != other_slots[now]:
            moved.append(address)
        elif may_renumber:
            continue
        elif old_node != new_node:
            moved.append(address)
        else:
            renumbered.append(address)
    return moved, renumbered


def _is_down(profile: Profile, address: PciAddress) -> bool:
    return profile.parts[address].facts.get(facts.LINK) == "down"


def _still_up(other: Profile, pairs: Pairs) -> Pairs:
    """Return the pairs, less the parts whose own link is down on the other machine."""
    return {address: now for address, now in pairs.items() if not _is_down(other, now)}


def _reachable(norm: Profile, other: Profile, pairs: Pairs) -> Pairs:
    """Return the pairs, less the parts that are behind a link that has gone down."""
    behind = set()
    for address, now in pairs.items():
        if _is_down(other, now) and not _is_down(norm, address):
            behind.update(_subtree(norm, address)[1:])
    return {address: now for address, now in pairs.items() if address not in behind}


def _differing(expected: Facts, found: Facts) -> list[Fact]:
    """Return the facts that both sides recorded, with different values."""
    return [fact for fact, value in expected.items() if found.get(fact, value) != value]


def _unexplained(changed: Sequence[Fact]) -> list[Fact]:
    """Return the changed facts that do not follow from another of them."""
    return [fact for fact in changed if not any(fact in cause.explains for cause in changed)]


def _subtree(profile: Profile, top: PciAddress) -> list[PciAddress]:
    """Return a part, followed by all the parts that hang from it."""
    found = [top]
    for parent in found:  # The list grows as it is walked.
        for address, part in profile.parts.items():
            if part.parent == parent and address not in found:
                found.append(address)
    return found


def _cards(profile: Profile, addresses: Sequence[PciAddress]) -> tuple[PciAddress, ...]:
    """Return the named cards that are at or below these addresses."""
    parts = (part for address in addresses for part in _subtree(profile, address))
    return tuple(dict.fromkeys(part for part in parts if part in profile.names))


def _listed(values: Iterable[object], most: int) -> str:
    return listing([str(value) for value in values], most)


def _layout_changes(norm: Profile, other: Profile, changed: Sequence[Fact]) -> Iterator[Change]:
    """Yield the changes in CPUs and NUMA nodes.

    The first CPU count that differs stands for the rest, except SMT, which no other count decides.
    """
    counts = [fact for fact in changed if fact.is_cpu_count]
    shown = [fact for fact in counts if fact in (counts[0], facts.SMT)]
    shown += [fact for fact in _unexplained(changed) if not fact.is_cpu_count]
    for fact in shown:
        expected = norm.layout[fact]
        found = other.layout[fact]
        is_fault = _is_fault(norm, None, fact, expected, found)
        yield Change(what=str(fact), expected=str(expected), found=str(found), is_fault=is_fault)


def _memory_changes(norm: Profile, other: Profile, same_nodes: bool) -> Iterator[Change]:
    """Yield the change in total memory, or else that of each node. One odd node is always named."""
    changed_nodes = []
    if same_nodes:
        for node, size in norm.memory.items():
            if node in other.memory and memory_differs(size, other.memory[node]):
                changed_nodes.append(node)
    expected = sum(norm.memory.values())
    found = sum(other.memory.values())
    total_differs = bool(norm.memory and other.memory) and memory_differs(expected, found)
    if total_differs and len(changed_nodes) != 1:
        yield _memory_change("memory", expected, found)
        return
    for node in changed_nodes:
        yield _memory_change(f"memory of NUMA node {node}", norm.memory[node], other.memory[node])


def _memory_change(what: str, expected: int, found: int) -> Change:
    def in_gib(size: int) -> str:
        decimals = 0 if size >= 64 << 30 else 2
        return f"{size / 2**30:.{decimals}f} GiB"

    is_less = found < expected
    return Change(what=what, expected=in_gib(expected), found=in_gib(found), is_fault=is_less)


def _unpaired_changes(
    has: Profile, lacks: Profile, paired: set[PciAddress], *, is_lost: bool
) -> Iterator[Change]:
    """Yield the parts that one machine `has` and the other `lacks`, as lost or else as added.

    One line covers a switch and the parts behind it, or all the functions of a card.
    """
    kinds = set(has.kinds).intersection(lacks.kinds)
    unpaired = {address for address, part in has.parts.items() if part.kind in kinds} - paired
    members_by_top: dict[PciAddress, list[PciAddress]] = {}
    for address in sorted(unpaired):
        members_by_top.setdefault(_topmost(has, address, unpaired), []).append(address)
    faulty_kinds = (*MAIN, OTHER) if is_lost else (GPU,)
    for top, members in members_by_top.items():
        main = [address for address in members if has.parts[address].kind in MAIN]
        what = f"{top} {has.parts[top].kind}"
        if has.parts[top].kind == BRIDGE and main:
            names = [f"{has.parts[address].kind} {address}" for address in main]
            what += f", with {listing(names, 6)}"
        yield Change(
            what=what,
            expected="present" if is_lost else "absent",
            found="missing" if is_lost else "added",
            is_fault=any(has.parts[address].kind in faulty_kinds for address in members),
            cards=_cards(has, members) if is_lost else (),
        )


def _topmost(profile: Profile, address: PciAddress, among: set[PciAddress]) -> PciAddress:
    """Return the highest part that `address` leads to by way of the parts in `among`.

    Each step goes to a part's parent, or else to the first function of its card.
    """
    for _ in range(_DEEPEST):
        parent = profile.parts[address].parent
        first_function = PciAddress.of(address.domain, address.bus, address.device, 0)
        if parent and parent in among and parent != address:
            address = parent
        elif first_function in among and first_function != address:
            address = first_function
        else:
            break
    return address


def _address_changes(
    norm: Profile, pairs: Pairs, addresses: Sequence[PciAddress], *, has_new_slot: bool
) -> Iterator[Change]:
    """Yield one line for these parts' new addresses, unless they are all bridges.

    The line names only the GPUs, NICs and drives, if any are affected.
    """
    main = [address for address in addresses if norm.parts[address].kind in MAIN]
    shown = main or [address for address in addresses if norm.parts[address].kind != BRIDGE]
    if not shown:
        return
    if len(shown) == 1:
        what = f"address of {norm.parts[shown[0]].kind}"
    else:
        what = f"addresses of {len(shown)} devices"
    found = _listed((pairs[address] for address in shown), 3)
    if not has_new_slot:
        found += ", in the same slot" if len(shown) == 1 else ", in the same slots"
    yield Change(
        what=what,
        expected=_listed(shown, 3),
        found=found,
        is_fault=has_new_slot and bool(main),
        cards=_cards(norm, main),
    )


def _fact_changes(
    norm: Profile, other: Profile, pairs: Pairs, elsewhere: set[PciAddress]
) -> Iterator[Change]:
    """Yield the changes in the models and facts of paired parts, and then those in settings.

    The NUMA node of a part in `elsewhere` gets no line, because its cause already has one.
    """
    settings: dict[Fact, dict[PciAddress, PciAddress]] = {}  # The pairs on which each has changed.
    for address, now in pairs.items():
        old = norm.parts[address]
        new = other.parts[now]
        changed = _unexplained(_differing(old.facts, new.facts))
        lines = [
            _fact_change(norm, address, now, fact, new.facts[fact])
            for fact in changed
            if not fact.is_setting
        ]
        if old.model and new.model and old.model != new.model:
            yield Change(
                what=f"{now} {old.kind} model",
                expected=old.model,
                found=new.model,
                is_fault=old.kind == GPU,
                cards=_cards(norm, [address]),
            )
            if old.kind != GPU:  # Another model is no fault in itself here, but a worse one is.
                yield from (line for line in lines if line.is_fault)
            continue
        yield from lines
        for fact in changed:
            is_explained = fact == facts.NUMA_NODE and address in elsewhere
            if fact.is_setting and not is_explained:
                settings.setdefault(fact, {})[address] = now
    for fact, affected in settings.items():
        if fact == facts.COMPUTE_DRIVER:
            yield _compute_driver_change(norm, other, affected)
        else:
            yield _setting_change(norm, other, fact, affected)


def _fact_change(
    norm: Profile, address: PciAddress, now: PciAddress, fact: Fact, found: str | float
) -> Change:
    """Return the line for one fact of the norm's part at `address`, which is at `now` today."""

    def with_unit(value: str | float) -> str:
        return value if isinstance(value, str) else f"{value:g}{fact.unit}"

    expected = norm.parts[address].facts[fact]
    return Change(
        what=f"{now} {fact}",
        expected=with_unit(expected),
        found=with_unit(found),
        is_fault=_is_fault(norm, address, fact, expected, found),
        cards=_cards(norm, [address]),
    )


def _compute_driver_change(norm: Profile, other: Profile, pairs: Pairs) -> Change:
    """Return the line for the GPUs that the compute driver has on only one of the machines."""

    def driven_gpus(profile: Profile) -> int:
        gpus = (part for part in profile.parts.values() if part.kind == GPU)
        return sum(gpu.facts.get(facts.COMPUTE_DRIVER) != "missing" for gpu in gpus)

    lost = {
        address: now
        for address, now in pairs.items()
        if norm.parts[address].facts[facts.COMPUTE_DRIVER] == "present"
    }
    found = str(driven_gpus(other))
    if lost:
        found += f", without {_listed(lost.values(), 2)}"
        old_drivers = {norm.parts[address].facts.get(facts.DRIVER) for address in lost}
        drivers = {other.parts[now].facts.get(facts.DRIVER) for now in lost.values()}
        if new_drivers := drivers - old_drivers - {None}:
            found += f", bound to {listing(sorted(map(str, new_drivers)))}"
    return Change(
        what="GPUs in the compute driver",
        expected=str(driven_gpus(norm)),
        found=found,
        is_fault=bool(lost),
        cards=_cards(norm, list(lost or pairs)),
    )


def _setting_change(norm: Profile, other: Profile, fact: Fact, pairs: Pairs) -> Change:
    """Return one line for a setting that has changed on all the parts in `pairs`.

    The line names only the GPUs, NICs and drives, if any are affected.
    """
    addresses = [address for address in pairs if norm.parts[address].kind in MAIN] or list(pairs)
    expected = {address: norm.parts[address].facts[fact] for address in addresses}
    found = {address: other.parts[pairs[address]].facts[fact] for address in addresses}
    return Change(
        what=f"{_listed((pairs[address] for address in addresses), 3)} {fact}",
        expected=_listed(dict.fromkeys(map(str, expected.values())), 4),
        found=_listed(dict.fromkeys(map(str, found.values())), 4),
        is_fault=any(_is_fault(norm, a, fact, expected[a], found[a]) for a in addresses),
        cards=_cards(norm, addresses),
    )


def _is_fault(
    norm: Profile, address: PciAddress | None, fact: Fact, expected: str | float, found: str | float
) -> bool:
    """Return whether the change of a fact is a fault. `address` is None for the layout's facts."""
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
            return is_worse and any(used_ports)  # A plain interface has the port None.
        case Fault.ON_MAIN_DEVICE:
            return kind in MAIN
        case Fault.UNBOUND:
            return found in _UNBOUND and (kind in (GPU, OTHER) or bool(used_ports))


def _link_changes(norm: Profile, other: Profile, pairs: Pairs) -> Iterator[Change]:
    """Yield the changes in NVLink and xGMI.

    Changes are grouped by GPU, because a lost link to a switch shows in all the GPU's pairs.
    """
    changed = _changed_links(norm, other, pairs)
    link_count = sum(link.kind != "none" for link in norm.links.values())
    all_changed_alike = len(changed) >= max(link_count, 2) and len(set(changed.values())) == 1
    while changed:
        # Each round takes the change that shows most often at one GPU.
        tally = Counter((end, change) for ends, change in changed.items() for end in ends)
        (gpu, change), times = tally.most_common(1)[0]
        if all_changed_alike:
            covered = list(changed)
            gpus = sorted({end for ends in covered for end in ends})
            where = "all GPUs'"
        else:
            covered = [ends for ends in changed if gpu in ends and changed[ends] == change]
            gpus = [gpu] if times > 1 else sorted(covered[0])
            where = " to ".join(str(pairs[address]) for address in gpus)
        before, after = change
        kind = after.kind if before.kind == "none" else before.kind
        yield Change(
            what=f"{where} {_LINK_KINDS[kind]} links",
            expected=_link_count(before),
            found=_link_count(after),
            is_fault=after.kind == "none" or (after.width or 0) < (before.width or 0),
            cards=_cards(norm, gpus),
        )
        for ends in covered:
            del changed[ends]


def _changed_links(
    norm: Profile, other: Profile, pairs: Pairs
) -> dict[Ends, tuple[DirectLink, DirectLink]]:
    """Return the norm's direct links that are known to have changed, each before and after."""
    changed = {}
    for ends, before in norm.links.items():
        if not all(end in pairs for end in ends):
            continue
        first, second = sorted(pairs[end] for end in ends)
        after = other.links.get((first, second))
        if after is None:
            continue
        width_differs = before.width and after.width and before.width != after.width
        if before.kind != after.kind or width_differs:
            changed[ends] = (before, after)
    return changed


def _link_count(link: DirectLink) -> str:
    if link.width:
        return str(link.width)
    return "none" if link.kind == "none" else "some"
