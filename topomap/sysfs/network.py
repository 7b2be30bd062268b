"""/sys/class/{infiniband,net,cxi}: each port and interface, and whether it can be used."""

from collections.abc import Callable, Iterator

from topomap.model.address import PciAddress
from topomap.model.errors import printable
from topomap.model.network import Nic, interface_kind, rdma_kind
from topomap.model.parts import PciDevice
from topomap.sysfs.access import DeviceFiles
from topomap.sysfs.files import Files
from topomap.sysfs.pci import owner

RDMA, VERBS, NET, CXI = (f"sys/class/{n}" for n in ("infiniband", "infiniband_verbs", "net", "cxi"))
ROUTES = "proc/net/route"
_EINVAL = 22  # what an interface gives for a speed that it does not know
# Switches, iWARP and usNIC, which neither NCCL nor UCX can use.
_OTHER_NODE_TYPES = ("2:", "3:", "4:", "5:", "6:")
_STATES = {"up": True, "down": False, "lowerlayerdown": False, "dormant": False}

Lookup = Callable[[PciAddress], PciDevice]


def read_nics(files: Files, pci: Lookup) -> tuple[Nic, ...]:
    return (*_ports(files, pci), *_interfaces(files, pci))


def _ports(files: Files, pci: Lookup) -> Iterator[Nic]:
    nodes = {files.get(f"{VERBS}/{node}/ibdev", str): node for node in files.list(VERBS)}
    dev = DeviceFiles(files)
    for name in files.list(RDMA):
        folder = f"{RDMA}/{name}"
        if not (address := owner(files, folder)):
            continue
        if (files.get(f"{folder}/node_type", str) or "").startswith(_OTHER_NODE_TYPES):
            continue
        # A container lists every adapter, but has the device files of only its own.
        node = nodes.get(name)
        withheld = dev.denies(f"infiniband/{node}", "infiniband") if node else any(nodes)
        for number in files.numbered(f"{folder}/ports") or (1,):
            port = f"{folder}/ports/{number}"
            kind = rdma_kind(pci(address), files.get(f"{port}/link_layer", "InfiniBand".__eq__))
            up = files.get(f"{port}/state", lambda text: text.split()[-1] == "ACTIVE")
            rate = files.get(f"{port}/rate", lambda text: _rate(text.split()[0]), (_EINVAL,))
            yield Nic(printable(name), kind, (address,), number, up, rate, withheld)


def _interfaces(files: Files, pci: Lookup) -> Iterator[Nic]:
    cxi = {address: name for name in files.list(CXI) if (address := owner(files, f"{CXI}/{name}"))}
    addressed, dev = read_addressed(files), DeviceFiles(files)
    for name, below in read_stacks(files).items():
        folder, addresses = f"{NET}/{name}", tuple(dict.fromkeys(filter(None, below.values())))
        up = _STATES.get(files.get(f"{folder}/operstate", str) or "")
        speed = None if up is False else files.get(f"{folder}/speed", _rate, (_EINVAL,))
        kind = "Slingshot" if addresses[0] in cxi else interface_kind(pci(addresses[0]), name)
        members = tuple(printable(member) for member in below if member != name)
        nic = Nic(
            printable(name), kind, addresses, None, up, speed and speed / 1000, members=members
        )
        if kind == "Slingshot" and not members:
            device = cxi.get(addresses[0])
            withheld = bool(device and dev.denies(device, "cxi"))
            yield nic._replace(device=device and printable(device), withheld=withheld)
            continue
        # A member of a bond or a bridge carries only its master's traffic.
        known = None if addressed is None else name in addressed
        has_address = False if files.target(f"{folder}/master") else known
        yield nic._replace(
            kind="Ethernet" if kind == "Slingshot" else kind, has_address=has_address
        )


def read_stacks(files: Files) -> dict[str, dict[str, PciAddress | None]]:
    """Each interface that leads to a PCI device: itself and those below it, with their devices."""
    owners = {name: owner(files, f"{NET}/{name}") for name in files.list(NET)}
    stacks = {}
    for name in owners:
        stack = [name]
        for upper in stack:
            entries = () if owners[upper] else files.list(f"{NET}/{upper}")
            lower = (entry[6:] for entry in entries if entry.startswith("lower_"))
            if "bridge" not in entries:  # UCX does not use bridges
                stack += (each for each in lower if each in owners and each not in stack)
        if any(owners[each] for each in stack):
            stacks[name] = {each: owners[each] for each in stack}
    return stacks


def read_addressed(files: Files) -> set[str] | None:
    """The interfaces with an IP address that is not link-local, as far as procfs shows it."""

    def rows(text: str) -> list[list[str]]:
        return [row for row in map(str.split, text.splitlines()) if len(row) > 1]

    if (routes := files.get(ROUTES, rows)) is None:
        return None
    link_local = ("0000FEA9", "A9FE0000")  # 169.254.0.0, in either byte order
    version_6 = files.get("proc/net/if_inet6", rows) or ()
    return {row[0] for row in routes if row[1] not in link_local} | {
        row[-1] for row in version_6 if not row[0].startswith("fe80")
    }


def _rate(text: str) -> float | None:
    """Drivers that do not know give -1, which some kernels print unsigned."""
    return float(text) if 0 < float(text) < 1e9 else None
