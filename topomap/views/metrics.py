"""`doctor`'s results as Prometheus metrics, for node_exporter's textfile collector."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from topomap.discovery.interconnect import adapters
from topomap.discovery.machine import Machine
from topomap.health.findings import Finding, Unchecked
from topomap.model.errors import printable

Labels = tuple[tuple[str, str], ...]


def metrics(machine: Machine, findings: Sequence[Finding], unchecked: Sequence[Unchecked]) -> str:
    healthy = all(finding.severity == "info" for finding in findings)
    codes = Counter[Labels]((("code", f.code), ("severity", f.severity)) for f in findings)
    affected = Counter[Labels](
        (("code", f.code), ("device", name), ("severity", f.severity))
        for f in findings
        for name in f.devices
    )
    names = adapters(machine) | {
        g.pci: g.name for g in machine.gpus if g.pci in machine.hardware.pci_classes
    }
    widths: dict[Labels, int] = {
        (("device", name), ("pci", str(address))): width
        for address, name in names.items()
        if address and (width := machine.link(address).width)
    }
    gauges: list[tuple[str, str, Mapping[Labels, int]]] = [
        ("healthy", "1 unless there is an error or a warning.", {(): int(healthy)}),
        ("gpus", "GPUs on the machine.", {(): len(machine.gpus)}),
        ("findings", "Findings of each kind.", codes),
        ("device_findings", "Findings that affect a GPU or a NIC.", affected),
        (
            "unchecked",
            "1 for a check that could not be made.",
            {(("code", u.code),): 1 for u in unchecked},
        ),
        ("link_lanes", "The present width of a GPU's or a NIC's PCIe link.", widths),
    ]
    return "\n".join(line for gauge in gauges for line in _lines(*gauge))


def _lines(name: str, text: str, values: Mapping[Labels, int]) -> Iterator[str]:
    yield f"# HELP topomap_{name} {text}"
    yield f"# TYPE topomap_{name} gauge"
    for labels, value in values.items():
        pairs = ",".join(f'{key}="{_escaped(label)}"' for key, label in labels)
        yield f"topomap_{name}{{{pairs}}} {value}" if pairs else f"topomap_{name} {value}"


def _escaped(text: str) -> str:
    return printable(text).replace("\\", "\\\\").replace('"', '\\"')
