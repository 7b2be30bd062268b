"""Which GPUs this process may not use. A GPU is withheld only on evidence."""

from collections.abc import Collection, Iterator

from topomap.model.address import PciAddress
from topomap.model.parts import AMD, INTEL, NVIDIA, PciDevice
from topomap.model.reader import Hardware, Slot
from topomap.sysfs.cgroup import read_mounts
from topomap.sysfs.files import Files


def read_withheld(
    files: Files,
    hardware: Hardware,
    gpus: Collection[PciDevice],
    excluded: Collection[PciAddress],
) -> frozenset[Slot]:
    def made_by(vendor: int) -> list[PciAddress]:
        return [gpu.address for gpu in gpus if gpu.vendor_id == vendor]

    withheld = {Slot(address) for address in excluded}
    if gpus:
        dev = _Dev(files)
        withheld.update(_nvidia(dev, hardware, made_by(NVIDIA)))
        withheld.update(_amd(dev, hardware, made_by(AMD)))
        withheld.update(_by_render_node(dev, hardware, made_by(INTEL)))
    return frozenset(withheld)


class _Dev:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._names = files.list("dev")

    def denies(self, node: str, *family: str) -> bool:
        """Whether a device file is out of reach. `family` starts the names of its relatives."""
        path = f"dev/{node}"
        if node in self._names or self._files.exists(path):
            return not self._files.tree.may_open(path)
        if any(name.startswith(family) for name in self._names):
            return True
        # With no relatives: a partial copy, a host whose driver has not made its files yet,
        # or a container without GPUs. Only the last has a tmpfs of its own at /dev.
        mounts = [mount.kind for mount in read_mounts(self._files) if mount.path == "dev"]
        return "null" in self._names and mounts[-1:] == ["tmpfs"]


def _nvidia(dev: _Dev, hardware: Hardware, gpus: list[PciAddress]) -> Iterator[Slot]:
    listed = {unit.slot: unit for unit in hardware.nvidia.units}
    for address in gpus:
        if unit := listed.get(Slot(address)):
            if unit.node and dev.denies(unit.node, "nvidia"):
                yield unit.slot
        # A container's procfs lists only its own GPUs. CUDA cannot use nouveau's or VFIO's.
        elif listed or hardware.driver(address) not in (None, "nvidia"):
            yield Slot(address)


def _amd(dev: _Dev, hardware: Hardware, gpus: list[PciAddress]) -> Iterator[Slot]:
    if not gpus:
        return
    kfd = hardware.amd
    if not kfd.ordered:
        yield from _by_render_node(dev, hardware, gpus)
        return
    if not kfd.doubt:
        listed = {unit.slot.address for unit in kfd.units}
        yield from (Slot(address) for address in gpus if address not in listed)
    yield from (u.slot for u in kfd.units if u.node and dev.denies(u.node, "dri", "kfd"))


def _by_render_node(dev: _Dev, hardware: Hardware, gpus: list[PciAddress]) -> Iterator[Slot]:
    for address in gpus:
        names = [n.name for n in hardware.kernel_names if n.address == address]
        nodes = [f"dri/{name}" for name in names if name.startswith("renderD")]
        denied = nodes and all(dev.denies(node, "dri") for node in nodes)
        if denied or hardware.driver(address) in ("", "vfio-pci"):
            yield Slot(address)
