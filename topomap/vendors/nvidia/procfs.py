"""/proc/driver/nvidia: UUIDs, device files, MIG instances and GPU memory nodes."""

import re

from topomap.model.address import PciAddress, as_address
from topomap.model.drivers import Driver, Slot, Unit
from topomap.model.errors import printable
from topomap.sysfs.files import Files, fields

GPUS = "proc/driver/nvidia/gpus"
CAPABILITIES = "proc/driver/nvidia/capabilities"


def read_information(files: Files) -> dict[PciAddress, dict[str, str]]:
    """Return the fields of the `information` file of each GPU that the driver lists."""
    information = {}
    for name in files.list(GPUS):
        if address := as_address(name):
            information[address] = files.get(f"{GPUS}/{name}/information", _information) or {}
    return information


def _information(text: str) -> dict[str, str]:
    found = fields(text)
    if not found:
        raise ValueError(text)
    return found


def read_driver(files: Files, information: dict[PciAddress, dict[str, str]]) -> Driver:
    """Return the GPUs of `information` in PCI order, each followed by its MIG instances."""
    units = []
    capable = files.list(CAPABILITIES) if information else []
    for address, info in sorted(information.items()):
        # Until a GPU has been initialised, its UUID is absent or all question marks.
        uuid = info.get("GPU UUID", "")
        minor = info.get("Device Minor", "")
        node = f"nvidia{minor}" if minor.isdecimal() else None
        model = printable(info.get("Model", "")).replace("Unknown", "") or None
        known = re.fullmatch(r"GPU-[0-9a-fA-F-]+", uuid)
        units.append(Unit(slot=Slot(address), uuid=uuid if known else None, model=model, node=node))
        instances = _mig_instances(files, minor) if f"gpu{minor}" in capable else []
        for index, instance in enumerate(instances):
            units.append(Unit(Slot(address, index), instance=instance))
    return Driver(tuple(units))


def _mig_instances(files: Files, minor: str) -> list[str]:
    """Return a GPU's MIG instances, each as the ids of its GPU instance and compute instance."""
    mig = f"{CAPABILITIES}/gpu{minor}/mig"
    return [
        f"{gi}/{ci}"
        for gi in files.numbered(mig, "gi")
        for ci in files.numbered(f"{mig}/gi{gi}", "ci")
    ]


def read_memory_nodes(files: Files) -> set[int]:
    """Return the ids of the NUMA nodes that are GPU memory, as on POWER9 and Grace."""
    found = (
        files.get(f"{GPUS}/{name}/numa_status", lambda text: int(fields(text)["Node"]))
        for name in files.list(GPUS)
    )
    return {node for node in found if node is not None}
