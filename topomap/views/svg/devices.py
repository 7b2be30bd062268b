"""The picture's PCI devices, inside their switches and host bridges."""

from collections.abc import Sequence

from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.placement.values import Placement
from topomap.views.outline import Branch, Leaf, brief, fold
from topomap.views.svg.colours import GREYED, HOST_BRIDGE, KINDS, OTHER, WHITE, worker_colour
from topomap.views.svg.drawing import GAP, Block, boxed, flow, label, stack

_CHIP = 172  # The width of a device's box.
_INSIDE = _CHIP - 2 * GAP


def chip(
    title: str, lines: list[str], fill: str, tooltip: Sequence[str], badges: Sequence[Block] = ()
) -> Block:
    """Return the box of a device or of memory: a title, some lines, and badges below them."""
    text = stack([label(title, _INSIDE, 11, bold=True), *(label(line, _INSIDE) for line in lines)])
    return boxed(stack([text, flow(badges, _INSIDE, 2)], 3), fill, *tooltip, least=_CHIP)


class Devices:
    """Draws a machine's PCI devices, with a badge for each worker that uses them."""

    def __init__(self, machine: Machine, workers: Sequence[Placement]) -> None:
        self._is_plan = bool(workers)
        # Each rank at an address, with the name of what it uses there: "" for a whole GPU.
        self._users: dict[PciAddress, set[tuple[int, str]]] = {}
        nics = {nic.name: nic.addresses for nic in machine.bus.nics} if workers else {}
        names = {gpu.pci: gpu.name for gpu in machine.gpus}
        for worker in workers:
            uses = [(address, name) for name in worker.nics for address in nics[name]]
            for address in worker.pci:
                prefix = f"{names.get(address)}."
                uses.append((address, brief([n for n in worker.devices if n.startswith(prefix)])))
            for address, name in uses:
                self._users.setdefault(address, set()).add((worker.rank, name))

    def root(self, root: Branch, room: float) -> Block:
        """Return a root complex with all that is below it. One with a single child is not drawn."""
        item = root.children[0] if len(root.children) == 1 else root
        return self._branch(item, room) if isinstance(item, Branch) else self._alike([item])

    def _branch(self, branch: Branch, room: float) -> Block:
        """Return the box of a host bridge or a switch, around its children."""
        inner = room - 2 * GAP
        blocks = [
            self._branch(item, inner) if isinstance(item, Branch) else self._alike(item)
            for item in fold(branch.children)
        ]
        name = "host bridge" if branch.kind == "root" else "PCIe switch"
        title = " · ".join(filter(None, (f"{name} {branch.name}", branch.speed)))
        body = stack([label(title, max(inner, _CHIP)), flow(blocks, inner)], 3)
        return boxed(body, HOST_BRIDGE if branch.kind == "root" else WHITE, title)

    def _alike(self, group: list[Leaf]) -> Block:
        """Return the box of one device, or of several identical ones."""
        leaf = group[0]
        names = [member.name for member in group]
        addresses = [member.pci.address for member in group]
        users = sorted({user for address in addresses for user in self._users.get(address, ())})
        if len(group) > 1:
            title = brief(names)
            lines = [f"{len(group)} x {leaf.model}"]
        else:
            runtime_names = list(leaf.aliases) if leaf.kind == "gpu" else []
            title = f"{leaf.name} {brief(runtime_names)}"
            lines = [brief(list(leaf.opencl))] if leaf.opencl else []
            lines.append(leaf.model)
        lines.append(" · ".join(filter(None, (str(leaf.pci.address), leaf.speed))))
        badges = [_badge(rank, "" if [name] == names else name) for rank, name in users]
        fill = self._fill(leaf, [rank for rank, _ in users])
        return chip(title, lines, fill, _tooltip(group), badges)

    def _fill(self, leaf: Leaf, ranks: list[int]) -> str:
        """Return a device's colour. In a plan, only a GPU with a single worker has one."""
        if not leaf.visible:
            return GREYED
        if not self._is_plan:
            return KINDS.get(leaf.kind, OTHER)
        if leaf.kind == "gpu" and len(ranks) == 1:
            return worker_colour(ranks[0])
        return WHITE


def _tooltip(group: list[Leaf]) -> list[str]:
    """Return all the names of each device in a group, and then what the devices have in common."""
    lines = [
        " ".join((member.name, *member.aliases, *member.opencl, str(member.pci.address)))
        for member in group
    ]
    leaf = group[0]
    lines += [leaf.model, leaf.speed]
    if leaf.pci.locality == "unknown":
        lines.append("locality unknown")
    elif leaf.pci.cpus:
        lines.append(f"near CPUs {leaf.pci.cpus}")
    else:
        lines.append("its CPUs are offline")
    if not leaf.visible:
        lines.append("not visible")
    return lines


def _badge(rank: int, name: str) -> Block:
    """Return a rank on its colour. `name` is its partition or NIC, if the title lacks that."""
    text = label(f"rank {rank} {name}", _INSIDE - 4, bold=True)
    return boxed(text, worker_colour(rank), pad=2)
