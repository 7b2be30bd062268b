"""What `doctor`'s checks give."""

from collections.abc import Iterable
from typing import NamedTuple

from topomap.discovery.interconnect import adapters
from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.model.device import Device
from topomap.model.errors import listing

NOT_RECORDED = "not recorded"
SEVERITIES = ("error", "warning", "info")  # The first two are real problems.
CODES = (
    "acs-redirect", "compute-skipped", "cpu-quota", "cpuset-far", "cpuset-tight",
    "device-permission", "firmware-conflict", "interrupts-far", "iommu-translated",
    "link-bottleneck", "link-down", "link-narrow", "link-slow", "locality-hidden",
    "memory-policy-refused", "no-driver", "node-without-memory", "numa-balancing",
    "opencl-ambiguous", "opencl-broken", "opencl-duplicate", "opencl-missing", "opencl-unloadable",
    "opencl-unregistered", "override-conflict", "override-missing", "pcie-errors",
    "priority-cores", "rdma-port-down", "slot-limited", "unexpected", "visibility",
)  # fmt: skip


class Card(NamedTuple):
    """A GPU, an accelerator or a NIC. Names shift when a card is lost, so each has its address."""

    name: str
    address: PciAddress

    def __str__(self) -> str:
        return self.name if str(self.address) in self.name else f"{self.name} at {self.address}"


class Finding(NamedTuple):
    """Something that is wrong with a machine or worth knowing, and what to do about it."""

    code: str
    severity: str
    evidence: str
    fix: str
    cards: tuple[Card, ...] = ()  # The cards that the finding affects.
    is_harmless: bool = False  # If True, not even --fail-on makes the finding an error.

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(card.name for card in self.cards)


class Unchecked(NamedTuple):
    """A check that could not be made."""

    code: str  # The code of the finding that could not be looked for.
    reason: str


def cards_of(machine: Machine) -> dict[PciAddress, Card]:
    """Return all the machine's cards, each under the one name that it has throughout a report."""
    names = {d.pci: d.name for d in machine.catalog.devices if d.pci and not d.parent}
    return {address: Card(name, address) for address, name in (adapters(machine) | names).items()}


def cards_for(gpus: Iterable[Device]) -> tuple[Card, ...]:
    """Return the cards of some GPUs or partitions, each once."""
    return tuple(dict.fromkeys(Card(gpu.parent or gpu.name, gpu.pci) for gpu in gpus if gpu.pci))


def listed(cards: Iterable[Card], most: int = 4) -> str:
    """Return a phrase that names the first `most` cards, and counts the rest."""
    return listing(list(map(str, cards)), most)


def is_healthy(findings: Iterable[Finding]) -> bool:
    """Return whether there is neither an error nor a warning among the findings."""
    return all(finding.severity == "info" for finding in findings)
