"""Locality overrides: our TOML file, or the NCCL topology XML that clouds publish."""

import tomllib
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from xml.etree.ElementTree import Element

from topomap.formats.safexml import is_xml, parse_xml
from topomap.formats.whole_files import read_file
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.errors import FormatError, ParseError, quoted
from topomap.vendors import VENDORS

FORMAT = 1
SIZE_LIMIT = 1 << 20
_PRIORITY = "priority_cores"
_EXAMPLE = '[devices] and then lines such as "0000:41:00.0" = { node = 1 }'


class Override(NamedTuple):
    """Where a file says that a device is. NCCL's files can give both a node and CPUs."""

    selector: str
    nodes: tuple[int, ...] = ()
    cpus: CpuSet | None = None
    switches: tuple[int, ...] = ()  # the switches above it, nearest first, by place in the file


def read_overrides(path: str, data: bytes | None = None) -> tuple[list[Override], CpuSet]:
    """Return where a file puts devices, and the CPUs that it says belong to priority cores.

    `data` is the file's contents, if the caller has already read them.
    """
    data = read_file(path, SIZE_LIMIT) if data is None else data
    root = parse_xml(data, path) if is_xml(data) else None
    try:
        if root is None:
            return _from_toml(data)
        return list(_from_nccl(root)), CpuSet()
    except UnicodeDecodeError:
        raise FormatError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FormatError(f"{path} is not TOML: {error}; it takes {_EXAMPLE}") from None
    except ValueError as error:
        raise FormatError(f"{path}: {error}") from None


def write_overrides(nodes: Mapping[PciAddress, int]) -> str:
    """Return the text of an override file that puts each device on its node."""
    lines = [f'"{address}" = {{ node = {node} }}\n' for address, node in nodes.items()]
    return "".join(["[devices]\n", *lines])


def _from_toml(data: bytes) -> tuple[list[Override], CpuSet]:
    keys = "format", "devices", _PRIORITY
    document = _table(tomllib.loads(data.decode("utf-8-sig")), "the file", *keys)
    if document.get("format", FORMAT) != FORMAT:
        raise ParseError(f"this topomap reads only format {FORMAT}")
    priority = _numbers(document[_PRIORITY], _PRIORITY) if _PRIORITY in document else CpuSet()
    if priority and "devices" not in document:
        return [], priority
    devices = document.get("devices")
    if not isinstance(devices, dict):
        raise ParseError(f"it names no devices; it takes {_EXAMPLE}")
    return list(_devices(devices)), priority


def _key(text: str) -> str:
    """Return a key in its standard spelling, so that Priority-Cores is priority_cores."""
    return text.strip().lower().replace("-", "_")


def _devices(devices: Mapping[str, object]) -> Iterator[Override]:
    """Yield an override for each line of the table [devices]."""
    runtime_prefixes = ("opencl", *(f"{vendor.runtime}:" for vendor in VENDORS))
    for selector, value in devices.items():
        name = quoted(selector)
        if _key(selector) == _PRIORITY:
            raise ParseError(f"{name} must come before the line [devices]")
        if selector.strip().lower().startswith(runtime_prefixes):
            raise ParseError(f"{name} changes with the environment; use its PCI address or gpu:N")
        entry = _table(value, name, "node", "cpus")
        if len(entry) != 1:
            raise ParseError(f"{name} needs either a node or cpus")
        if "node" in entry:
            yield Override(selector, nodes=tuple(_numbers(entry["node"], name)))
        else:
            yield Override(selector, cpus=_numbers(entry["cpus"], name))


def _table(value: object, name: str, *keys: str) -> dict[str, object]:
    """Return a TOML table with its keys respelt. Raises ParseError if it has any beyond `keys`."""
    if not isinstance(value, dict):
        raise ParseError(f'{name} needs {{ node = 1 }} or {{ cpus = "16-31" }}')
    table = {_key(key): item for key, item in value.items()}
    if len(table) < len(value):
        raise ParseError(f"{name} has the same key twice")
    if unknown := table.keys() - keys:
        key = next(iter(unknown))
        raise ParseError(f"{name} has an unknown key {quoted(key)}; it takes {' or '.join(keys)}")
    return table


def _numbers(value: object, name: str) -> CpuSet:
    """Return the numbers in a value such as 1, "0-3" or [0, 1]. Errors call the value `name`."""
    numbers = CpuSet(",".join(map(str, value if isinstance(value, list) else [value])))
    if not numbers:
        raise ParseError(f"{name} is given an empty list")
    return numbers


def _from_nccl(root: Element) -> Iterator[Override]:
    """Yield an override for each device of which an NCCL topology says anything."""
    if root.tag != "system" or root.find("cpu") is None:
        raise ParseError("it is XML, but not an NCCL topology: there is no <system> with a <cpu>")
    switches = {pci: number for number, pci in enumerate(root.iter("pci"))}

    def devices(parent: Element, above: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the address of each device below an element, with the switches above it."""
        for pci in parent.findall("pci"):
            # A switch's address is not used: the files for VMs invent theirs.
            if pci.find("pci") is not None or pci.get("class", "").startswith("0x0604"):
                yield from devices(pci, (switches[pci], *above))
            else:
                yield pci.get("busid", ""), above

    for cpu in root.findall("cpu"):
        number = cpu.get("numaid", "-1").strip()
        nodes = () if number == "-1" else tuple(CpuSet(number))
        cpus = CpuSet.from_mask(cpu.get("affinity", "")) or None
        for address, above in devices(cpu, ()):
            if nodes or cpus or above:
                yield Override(
                    selector=str(PciAddress(address)), nodes=nodes, cpus=cpus, switches=above
                )
