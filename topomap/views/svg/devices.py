"""The picture's PCI devices, inside their switches and host bridges."""

from collections.abc import Sequence

from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.placement.values import Placement
from topomap.views.outline import Branch, Leaf, brief, fold
from topomap.views.svg.colours import GREYED, HOST_BRIDGE, KINDS, OTHER, WHITE, worker_colour
from topomap.views.svg.drawing import GAP, Block, boxed, flow, label, stack

_CHIP = 172
_INSIDE = _CHIP - 2 * GAP


def chip(
    title: str, lines: list[str], fill: str, tooltip: Sequence[str], badges: Sequence[Block] = ()
) -> Block:
    text = stack([label(title, _INSIDE, 11, bold=True), *(label(line, _INSIDE) for line in lines)])
    return boxed(stack([text, flow(badges, _INSIDE, 2)], 3), fill, *tooltip, least=_CHIP)


class Devices:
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
        item = root.children[0] if len(root.children) == 1 else root
        return self._branch(item, room) if isinstance(item, Branch) else self._alike([item])

    def _branch(self, branch: Branch, room: float) -> Block:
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
        leaf, names = group[0], [each.name for each in group]
        users = sorted({use for each in group for use in self._users.get(each.pci.address, ())})
        fill = KINDS.get(leaf.kind, OTHER) if leaf.visible else GREYED
        if self._is_plan and leaf.visible:
            fill = worker_colour(users[0][0]) if len(users) == 1 and leaf.kind == "gpu" else WHITE
        runtime = list(leaf.aliases) if leaf.kind == "gpu" else []
        title = brief(names) if len(group) > 1 else f"{leaf.name} {brief(runtime)}"
        model = f"{len(group)} x {leaf.model}" if len(group) > 1 else leaf.model
        foot = " · ".join(filter(None, (str(leaf.pci.address), leaf.speed)))
        tips = [
            " ".join((each.name, *each.aliases, *each.opencl, str(each.pci.address)))
            for each in group
        ]
        near = f"near CPUs {leaf.pci.cpus}" if leaf.pci.cpus else "its CPUs are offline"
        place = "locality unknown" if leaf.pci.locality == "unknown" else near
        tooltip = (*tips, leaf.model, leaf.speed, place, "" if leaf.visible else "not visible")
        badges = [_badge(rank, "" if [name] == names else name) for rank, name in users]
        opencl = [brief(list(leaf.opencl))] if leaf.opencl and len(group) == 1 else []
        return chip(title, [*opencl, model, foot], fill, tooltip, badges)


def _badge(rank: int, name: str) -> Block:
    """A rank on its colour. `name` is its partition or NIC, where the title does not say that."""
    text = label(f"rank {rank} {name}", _INSIDE - 4, bold=True)
    return boxed(text, worker_colour(rank), pad=2)
