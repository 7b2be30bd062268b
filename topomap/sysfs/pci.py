"""/sys/bus/pci: the PCI tree, what is near each device, and its link."""

import errno
import re
from collections.abc import Callable, Container, Sequence

from topomap.model.address import PciAddress, as_address
from topomap.model.cpuset import CpuSet
from topomap.model.parts import Link, Nearby, NumaNode, PciDevice, cpus_near, nearby
from topomap.sysfs.files import Files, cpu_list, hexadecimal, natural

PCI = "sys/bus/pci/devices"

# Reading one of these resumes a suspended device (Linux commit 48991e493507).
WAKING_ATTRIBUTES = ("current_link_speed", "current_link_width", "max_link_width")


def read_classes(files: Files) -> dict[PciAddress, int]:
    """Return every device's class and subclass. No other attribute is read for all devices."""
    classes = {}
    for name in files.list(PCI):
        address = as_address(name)
        if not address:
            continue
        code = files.get(f"{PCI}/{name}/class", _class)
        if code is None and not files.exists(f"{PCI}/{name}/class"):
            files.notices.add("missing-attribute", f"PCI device {name} has no class, or is gone")
        classes[address] = code or 0
    return classes


def _class(text: str) -> int:
    """Parse a class code, and drop its last byte, which is the programming interface."""
    code = int(text, 16)
    if not 0 <= code <= 0xFFFFFF:
        raise ValueError(text)
    return code >> 8


def read_position(
    files: Files, address: PciAddress, existing: Container[PciAddress]
) -> tuple[PciAddress | None, str]:
    """Return a device's parent and root complex, from the path that its link points to."""
    parts = (files.target(f"{PCI}/{address}") or "").rstrip("/").split("/")[:-1]
    # VMD nests a second root under an endpoint; the outer one is the real root complex.
    roots = [
        part for part in parts if part.startswith("pci") and ":" in part and part.isprintable()
    ]
    above = (as_address(part) for part in reversed(parts) if ":" in part)
    parents = (other for other in above if other and other in existing and other != address)
    parent = next(parents, None)
    return parent, roots[0] if roots else f"pci{address.domain:04x}:{address.bus:02x}"


def owner(files: Files, path: str) -> PciAddress | None:
    """Return the PCI device that an entry of /sys/class belongs to, or None if it is virtual."""
    for link in (path, f"{path}/device"):
        parts = reversed((files.resolve(link) or "").split("/"))
        if address := next(filter(None, map(as_address, parts)), None):
            return address
    return None


def read_physical_function(files: Files, address: PciAddress) -> PciAddress | None:
    """Return the physical function that a virtual function is part of, or None for any other."""
    target = files.target(f"{PCI}/{address}/physfn")
    return as_address(target.rstrip("/").rpartition("/")[2]) if target else None


def read_ids(files: Files, address: PciAddress) -> tuple[int | None, int | None]:
    """Return a device's vendor id and device id."""
    folder = f"{PCI}/{address}"
    return files.get(f"{folder}/vendor", hexadecimal), files.get(f"{folder}/device", hexadecimal)


def read_nearby(
    files: Files,
    address: PciAddress,
    online: CpuSet,
    nodes: Sequence[NumaNode],
    parent: Callable[[], PciDevice | None],
    offline_nodes: Container[int],
) -> Nearby:
    """Return the CPUs and nodes near a device.

    The first of these that says anything decides: `local_cpus` and `local_cpulist`, then
    `numa_node`, then the device's parent. Attributes that contradict each other cost a warning.
    """
    folder = f"{PCI}/{address}"
    mask = (files.get(f"{folder}/local_cpus", CpuSet.from_mask) or CpuSet()) & online
    listed = (files.get(f"{folder}/local_cpulist", cpu_list) or CpuSet()) & online
    number = files.get(f"{folder}/numa_node", int)
    node = next((node for node in nodes if node.id == number), None)
    if node and node.id in offline_nodes and not mask | listed:
        return Nearby(CpuSet(), (node.id,), "firmware")

    def conflict(what: str, settled: CpuSet | None = None) -> Nearby:
        """Warn of a contradiction, and return the `settled` CPUs or else an unknown place."""
        outcome = f"numa_node settles it as {settled}" if settled else "neither is trusted"
        if len(nodes) > 1:  # with one node, nothing rides on it
            files.notices.add("firmware-conflict", f"{address}: {what}; {outcome}")
        return nearby(settled, online, nodes)

    if mask and listed and mask != listed:
        settled = node.cpus if node and node.cpus in (mask, listed) else None
        return conflict(f"local_cpus says {mask} but local_cpulist says {listed}", settled)
    stated = mask or listed
    if stated and stated != online:
        if node and node.cpus and node.cpus.isdisjoint(stated):
            return conflict(f"local_cpus says {stated} but numa_node says {node.id}")
        return nearby(stated, online, nodes)
    # For a device with no node the kernel prints every CPU, which tells us nothing.
    if node:
        return nearby(cpus_near(node, nodes), online, nodes)
    above = parent()
    if above:
        return above.nearby
    # One node may have all the online CPUs without being the only place for a device.
    if any(other.id in offline_nodes and other.memory_kind == "ordinary" for other in nodes):
        return nearby(None, online, ())
    return nearby(None, online, nodes)


def is_asleep(files: Files, address: PciAddress) -> bool:
    status = files.get(f"{PCI}/{address}/power/runtime_status", str)
    return status in ("suspended", "suspending")


def read_link(files: Files, address: PciAddress) -> Link:
    """Return a device's PCIe link. Of a sleeping device, only what does not wake it is read."""
    folder = f"{PCI}/{address}"
    quiet = (errno.EINVAL, errno.ENODEV)
    max_speed = files.get(f"{folder}/max_link_speed", _speed, quiet)
    if is_asleep(files, address):
        return Link(max_speed=max_speed)
    speed = files.get(f"{folder}/current_link_speed", _speed, quiet)
    lanes = files.get(f"{folder}/current_link_width", _lanes, quiet)
    max_lanes = files.get(f"{folder}/max_link_width", _lanes, quiet)
    return Link(
        speed=speed,
        width=_width(lanes),
        max_speed=max_speed,
        max_width=_width(max_lanes),
        silent=lanes == 63 and not speed,  # 63 is the width's six bits, all ones.
    )


def _lanes(text: str) -> int:
    return natural(text or "0")


def _speed(text: str) -> float | None:
    """Parse `8 GT/s`, `8.0 GT/s PCIe` or `Unknown speed` into GT/s."""
    if not text or text.startswith("Unknown"):
        return None
    return float(re.findall(r"^(\d{1,4}(?:\.\d)?) GT/s", text)[0])


def _width(lanes: int | None) -> int | None:
    """Return a number of lanes, or None if no working link can have that many."""
    # A link that is down reads 0; a function without a link, 63 or 255.
    return lanes if lanes and lanes <= 32 else None


def read_driver(files: Files, address: PciAddress) -> str | None:
    """Return the name of a device's driver: "" if there is none, None if it was not recorded."""
    folder = f"{PCI}/{address}"
    if driver := files.target(f"{folder}/driver"):
        return driver.rstrip("/").rpartition("/")[2]
    # Every device has `driver_override`, so a copy without it may have left out `driver` too.
    return "" if files.exists(f"{folder}/driver_override") else None


def read_interrupts(files: Files, address: PciAddress) -> list[int]:
    """Return the numbers of a device's MSI interrupts or, if it has none, of its legacy one."""
    folder = f"{PCI}/{address}"
    legacy = files.get(f"{folder}/irq", int)
    return list(files.numbered(f"{folder}/msi_irqs")) or ([legacy] if legacy else [])


def read_interrupt_cpus(files: Files, address: PciAddress) -> dict[int, CpuSet]:
    """Return the CPUs that serve each of a device's interrupts."""
    served = {
        irq: files.cpus(f"proc/irq/{irq}", "effective_affinity_list", "smp_affinity_list")
        for irq in read_interrupts(files, address)
    }
    return {irq: cpus for irq, cpus in served.items() if cpus}
