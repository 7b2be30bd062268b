"""/sys/class/{infiniband,net,cxi}: each port and interface, and whether it can be used."""

from collections.abc import Callable, Container, Iterator, Mapping

from topomap.model.address import PciAddress
from topomap.model.errors import printable
from topomap.model.network import Nic, interface_kind, rdma_kind
from topomap.model.parts import PciDevice
from topomap.sysfs.access import DeviceFiles
from topomap.sysfs.files import Files
from topomap.sysfs.pci import owner

RDMA = "sys/class/infiniband"
VERBS = "sys/class/infiniband_verbs"
NET = "sys/class/net"
CXI = "sys/class/cxi"
ROUTES = "proc/net/route"
_EINVAL = 22  # what an interface gives for a speed that it does not know
# Switches, iWARP and usNIC, which neither NCCL nor UCX can use.
_OTHER_NODE_TYPES = ("2:", "3:", "4:", "5:", "6:")
_STATES = {"up": True, "down": False, "lowerlayerdown": False, "dormant": False}

Lookup = Callable[[PciAddress], PciDevice]


def read_nics(files: Files, pci: Lookup) -> tuple[Nic, ...]:
    """Return every RDMA port, and then every interface that leads to a PCI device."""
    return (*_ports(files, pci), *_interfaces(files, pci))


def _ports(files: Files, pci: Lookup) -> Iterator[Nic]:
    """Yield each port of each RDMA adapter."""
    # Each adapter's file under /dev/infiniband, such as uverbs0, by the adapter's name.
    device_files = {files.get(f"{VERBS}/{entry}/ibdev", str): entry for entry in files.list(VERBS)}
    dev = DeviceFiles(files)
    for name in files.list(RDMA):
        folder = f"{RDMA}/{name}"
        address = owner(files, folder)
        if not address:
            continue
        if (files.get(f"{folder}/node_type", str) or "").startswith(_OTHER_NODE_TYPES):
            continue
        # A container lists every adapter, but has the device files of only its own.
        if device_file := device_files.get(name):
            withheld = dev.denies(f"infiniband/{device_file}", "infiniband")
        else:
            withheld = any(device_files)
        for number in files.numbered(f"{folder}/ports") or (1,):
            port = f"{folder}/ports/{number}"
            adapter = pci(address)
            is_infiniband = files.get(f"{port}/link_layer", lambda text: text == "InfiniBand")
            yield Nic(
                name=printable(name),
                kind=rdma_kind(adapter, is_infiniband),
                addresses=(address,),
                port=number,
                up=files.get(f"{port}/state", lambda text: text.split()[-1] == "ACTIVE"),
                rate=files.get(f"{port}/rate", lambda text: _rate(text.split()[0]), (_EINVAL,)),
                withheld=withheld,
            )


def _interfaces(files: Files, pci: Lookup) -> Iterator[Nic]:
    """Yield each interface that leads to a PCI device, including bonds and VLANs."""
    cxi_names = {}
    for name in files.list(CXI):
        if address := owner(files, f"{CXI}/{name}"):
            cxi_names[address] = name
    addressed = read_addressed(files)
    dev = DeviceFiles(files)
    for name, stack in read_stacks(files).items():
        nic = _interface(files, pci, name, stack, cxi_names)
        if nic.kind == "Slingshot" and not nic.members:
            device = cxi_names.get(nic.addresses[0])
            withheld = bool(device and dev.denies(device, "cxi"))
            yield nic._replace(device=device and printable(device), withheld=withheld)
            continue
        if nic.kind == "Slingshot":  # A bond or a VLAN over Slingshot carries only sockets.
            nic = nic._replace(kind="Ethernet")
        # A member of a bond or a bridge carries only its master's traffic.
        if files.target(f"{NET}/{name}/master"):
            nic = nic._replace(has_address=False)
        elif addressed is not None:
            nic = nic._replace(has_address=name in addressed)
        yield nic


def _interface(
    files: Files,
    pci: Lookup,
    name: str,
    stack: Mapping[str, PciAddress | None],
    slingshot: Container[PciAddress],
) -> Nic:
    """Return one interface with its kind, state and speed. `stack` is from `read_stacks`."""
    addresses = tuple(dict.fromkeys(filter(None, stack.values())))
    up = _STATES.get(files.get(f"{NET}/{name}/operstate", str) or "")
    megabits = None if up is False else files.get(f"{NET}/{name}/speed", _rate, (_EINVAL,))
    kind = "Slingshot" if addresses[0] in slingshot else interface_kind(pci(addresses[0]), name)
    return Nic(
        name=printable(name),
        kind=kind,
        addresses=addresses,
        up=up,
        rate=megabits / 1000 if megabits else None,
        members=tuple(printable(member) for member in stack if member != name),
    )


def read_stacks(files: Files) -> dict[str, dict[str, PciAddress | None]]:
    """Return the stack of each interface that leads to a PCI device.

    A stack is the interface itself and all those below it, such as a bond's members. Each is given
    with its PCI device, or with None if it is virtual.
    """
    owners = {name: owner(files, f"{NET}/{name}") for name in files.list(NET)}
    stacks = {}
    for name in owners:
        stack = [name]
        for upper in stack:  # The list grows as lower interfaces are found.
            if owners[upper]:
                continue
            for lower in _lower_interfaces(files, upper):
                if lower in owners and lower not in stack:
                    stack.append(lower)
        if any(owners[member] for member in stack):
            stacks[name] = {member: owners[member] for member in stack}
    return stacks


def _lower_interfaces(files: Files, name: str) -> list[str]:
    """Return the interfaces directly below a virtual one: none for a bridge, which UCX shuns."""
    entries = files.list(f"{NET}/{name}")
    if "bridge" in entries:
        return []
    return [entry.removeprefix("lower_") for entry in entries if entry.startswith("lower_")]


def read_addressed(files: Files) -> set[str] | None:
    """Return the interfaces whose IP address is not link-local, or None if procfs does not say."""

    def rows(text: str) -> list[list[str]]:
        return [row for row in map(str.split, text.splitlines()) if len(row) > 1]

    routes = files.get(ROUTES, rows)
    if routes is None:
        return None
    link_local = ("0000FEA9", "A9FE0000")  # 169.254.0.0, in either byte order
    with_ipv4 = {row[0] for row in routes if row[1] not in link_local}
    ipv6_addresses = files.get("proc/net/if_inet6", rows) or ()
    with_ipv6 = {row[-1] for row in ipv6_addresses if not row[0].startswith("fe80")}
    return with_ipv4 | with_ipv6


def _rate(text: str) -> float | None:
    """Parse a speed. A driver that does not know it gives -1, which some kernels print unsigned."""
    return float(text) if 0 < float(text) < 1e9 else None
