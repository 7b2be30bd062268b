"""`doctor`'s results as Prometheus metrics, for node_exporter's textfile collector."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from topomap.discovery.machine import Machine
from topomap.health.findings import Card, Finding, Unchecked, cards_of, is_healthy
from topomap.health.pcie import error_counts
from topomap.model.errors import printable

Labels = tuple[tuple[str, str], ...]


def metrics(machine: Machine, findings: Sequence[Finding], unchecked: Sequence[Unchecked]) -> str:
    """Return the report, the cards' link widths and the PCIe errors in Prometheus's text format."""
    cards = cards_of(machine)

    def about(card: Card, **more: str) -> Labels:
        return tuple(sorted({"device": card.name, "pci": str(card.address), **more}.items()))

    codes: Counter[Labels] = Counter()
    affected: Counter[Labels] = Counter()
    for finding in findings:
        codes[("code", finding.code), ("severity", finding.severity)] += 1
        for card in finding.cards:
            affected[about(card, code=finding.code, severity=finding.severity)] += 1
    skipped: dict[Labels, int] = {(("code", check.code),): 1 for check in unchecked}
    widths = {
        about(card): width
        for address, card in cards.items()
        if (width := machine.link(address).width)
    }
    errors = {
        about(cards.get(address, Card("", address)), kind=kind): count
        for address, kinds in error_counts(machine).items()
        for kind, count in kinds.items()
    }
    families: list[tuple[str, str, Mapping[Labels, int]]] = [
        ("healthy", "1 unless there is an error or a warning.", {(): int(is_healthy(findings))}),
        ("gpus", "GPUs on the machine.", {(): len(machine.gpus)}),
        ("findings", "Findings of each kind.", codes),
        ("device_findings", "Findings that affect a GPU or a NIC.", affected),
        ("unchecked", "1 for a check that could not be made.", skipped),
        ("link_lanes", "The present width of a GPU's or a NIC's PCIe link.", widths),
        ("pcie_errors_total", "PCIe errors since boot, on the paths of GPUs and NICs.", errors),
    ]
    return "\n".join(line for family in families for line in _lines(*family))


def _lines(name: str, description: str, values: Mapping[Labels, int]) -> Iterator[str]:
    """Yield the lines of one family of metrics: its help, its type and each value."""
    yield f"# HELP topomap_{name} {description}"
    yield f"# TYPE topomap_{name} {'counter' if name.endswith('_total') else 'gauge'}"
    for labels, value in values.items():
        pairs = ",".join(f'{key}="{_escaped(label)}"' for key, label in labels)
        yield f"topomap_{name}{{{pairs}}} {value}" if pairs else f"topomap_{name} {value}"


def _escaped(text: str) -> str:
    return printable(text).replace("\\", "\\\\").replace('"', '\\"')
