"""What matters at a site: how a machine stands against a good one, and which findings fail."""

from collections.abc import Collection, Iterator

from topomap.discovery.machine import Machine
from topomap.health.compare import Change, compare, not_compared
from topomap.health.doctor import Report, report, sorted_report
from topomap.health.findings import Card, Finding, Unchecked, cards_of
from topomap.health.pairing import Pairs, pair
from topomap.health.profile import Profile, profile
from topomap.model.address import PciAddress
from topomap.model.errors import listing


def against(machine: Machine, good: Machine) -> Report:
    """The machine's report, with its differences from a good one."""
    norm, found = profile(good), profile(machine)
    pairs, (findings, unchecked) = pair(norm, found), report(machine)
    usual: dict[str, set[PciAddress | None]] = {}
    for finding in report(good)[0]:
        if finding.severity == "warning":
            usual.setdefault(finding.code, set()).update(
                pairs.get(c.address) for c in finding.cards
            )

    def judged(finding: Finding) -> Finding:
        is_usual = finding.severity == "warning" and finding.code in usual
        if not is_usual or not usual[finding.code] >= {card.address for card in finding.cards}:
            return finding
        evidence = f"{finding.evidence}; the good machine has this too"
        return finding._replace(severity="info", evidence=evidence)

    differences = _differences(machine, norm, found, pairs)
    return sorted_report((*differences, *map(judged, findings), *unchecked))


def _differences(
    machine: Machine, norm: Profile, found: Profile, pairs: Pairs
) -> Iterator[Finding | Unchecked]:
    cards = cards_of(machine)

    def card(expected: PciAddress) -> Card:
        """By this machine's names. Another card may have taken a lost one's name, or address."""
        if address := pairs.get(expected):
            return cards.get(address, Card(str(address), address))
        return Card(f"former {expected}" if expected in found.parts else str(expected), expected)

    def finding(change: Change) -> Finding:
        severity, fix = "error", "repair it; or, if the change is meant, renew the good recording"
        if not change.is_fault:
            severity, fix = "info", "none is needed; renew the good recording to stop seeing it"
        affected = tuple(map(card, change.cards))
        names = [each.name for each in affected if each.name != str(each.address)]
        what = f"{change.what} ({listing(names, 3)})" if names else change.what
        evidence = f"{what}: {change.found}; expected {change.expected}"
        return Finding("unexpected", severity, evidence, fix, affected)

    yield from map(finding, compare(norm, found))
    lacking = [
        f"{fact} ({listing([card(a).name for a in addresses], 3)})" if addresses else fact
        for fact, addresses in not_compared(norm, found).items()
    ]
    if not norm.kinds:
        yield Unchecked(
            "unexpected", "cannot check the cards, since the good recording has no PCI device"
        )
    if lacking:
        yield Unchecked("unexpected", f"only the good recording shows {listing(lacking, 12)}")


def with_policy(found: Report, ignore: Collection[str], fail_on: Collection[str]) -> Report:
    findings = (
        f._replace(severity="error")
        if f.code in fail_on and f.severity == "info" and not f.is_harmless
        else f
        for f in found[0]
    )
    results: tuple[Finding | Unchecked, ...] = (*findings, *found[1])
    return sorted_report(each for each in results if each.code not in ignore)
