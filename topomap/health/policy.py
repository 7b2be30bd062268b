"""What matters at a site: how a machine stands against a good one, and which findings fail."""

from collections.abc import Collection, Iterator

from topomap.discovery.machine import Machine
from topomap.health.compare import Change, compare, not_compared
from topomap.health.doctor import Report, report, sorted_report
from topomap.health.findings import Card, Finding, Unchecked, cards_of
from topomap.health.pairing import Pairs, pair
from topomap.health.profile import Profile, profile
from topomap.model.address import PciAddress
from topomap.model.errors import FormatError, listing


def against(machine: Machine, good: Machine) -> Report:
    """Return the machine's report, with its differences from a good machine.

    A warning that the good machine has too, for the same cards, becomes information.
    """
    norm = profile(good)
    found = profile(machine)
    if bool(norm.kinds) != bool(found.kinds):
        side = "this machine" if norm.kinds else "the good recording"
        raise FormatError(f"cannot check against the good machine: {side} has no PCI device at all")
    pairs = pair(norm, found)
    findings, unchecked = report(machine)
    usual = _usual_warnings(good, pairs)

    def judged(finding: Finding) -> Finding:
        if finding.severity != "warning" or finding.code not in usual:
            return finding
        if any(card.address not in usual[finding.code] for card in finding.cards):
            return finding
        evidence = f"{finding.evidence}; the good machine has this too"
        return finding._replace(severity="info", evidence=evidence)

    differences = _differences(machine, norm, found, pairs)
    return sorted_report((*differences, *map(judged, findings), *unchecked))


def _usual_warnings(good: Machine, pairs: Pairs) -> dict[str, set[PciAddress | None]]:
    """Return the codes of the good machine's warnings, each with its cards' counterparts."""
    usual: dict[str, set[PciAddress | None]] = {}
    findings, _ = report(good)
    for finding in findings:
        if finding.severity == "warning":
            counterparts = (pairs.get(card.address) for card in finding.cards)
            usual.setdefault(finding.code, set()).update(counterparts)
    return usual


def _differences(
    machine: Machine, norm: Profile, found: Profile, pairs: Pairs
) -> Iterator[Finding | Unchecked]:
    """Yield a finding for each difference from the norm, and then what could not be compared."""
    cards = cards_of(machine)

    def card_for(expected: PciAddress) -> Card:
        """Return the card that the norm has at this address, under its name on this machine.

        A lost card goes by its address, since another card may have taken its name. If another
        part has taken the address too, the card is called "former".
        """
        if address := pairs.get(expected):
            return cards.get(address, Card(str(address), address))
        return Card(f"former {expected}" if expected in found.parts else str(expected), expected)

    for change in compare(norm, found):
        yield _as_finding(change, tuple(map(card_for, change.cards)))
    lacking = []
    for fact, addresses in not_compared(norm, found).items():
        names = [card_for(address).name for address in addresses]
        lacking.append(f"{fact} ({listing(names, 3)})" if names else fact)
    if lacking:
        yield Unchecked("unexpected", f"only the good recording shows {listing(lacking, 12)}")


def _as_finding(change: Change, affected: tuple[Card, ...]) -> Finding:
    if change.is_fault:
        severity = "error"
        fix = "repair it; or, if the change is meant, renew the good recording"
    else:
        severity = "info"
        fix = "none is needed; renew the good recording to stop seeing it"
    names = [card.name for card in affected if card.name != str(card.address)]
    what = f"{change.what} ({listing(names, 3)})" if names else change.what
    evidence = f"{what}: {change.found}; expected {change.expected}"
    return Finding(code="unexpected", severity=severity, evidence=evidence, fix=fix, cards=affected)


def with_policy(found: Report, ignore: Collection[str], fail_on: Collection[str]) -> Report:
    """Drop the codes in `ignore`. Turn info in `fail_on` into errors, unless it is harmless."""
    findings, unchecked = found
    results: list[Finding | Unchecked] = []
    for finding in findings:
        must_fail = finding.code in fail_on and not finding.is_harmless
        if must_fail and finding.severity == "info":
            finding = finding._replace(severity="error")
        results.append(finding)
    results += unchecked
    return sorted_report(result for result in results if result.code not in ignore)
