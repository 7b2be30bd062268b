"""The results of `bench`."""

import statistics
from collections.abc import Sequence

from topomap.compute.bench import LOCKED, METRICS, Result
from topomap.formats.overrides import write_overrides
from topomap.views.documents import Document, locality_document
from topomap.views.text import bold, numbers, table, wrap

_HEADER = ("NODE", "LOCKED IN", "LOCKED OUT", "ORDINARY IN", "ORDINARY OUT", "LAUNCH")
_UNITS = (
    "GB/s into and out of the device, and microseconds for a launch: the median of the rounds, "
    "with half their range."
)


def suggestion(results: Sequence[Result]) -> str | None:
    """Return an override file for the devices whose unknown node the timings have revealed."""
    nodes = {
        result.device.pci: result.fastest_node
        for result in results
        if result.verdict == "suggests" and result.device.pci and result.fastest_node is not None
    }
    return write_overrides(nodes) if nodes else None


def bench_document(results: Sequence[Result], size: int) -> Document:
    """Return the results as JSON data. `size` is the bytes of each copy."""

    def summary(values: Sequence[float]) -> Document:
        return {"median": statistics.median(values), "min": min(values), "max": max(values)}

    return {
        "bytes": size,
        "devices": [
            {
                "name": result.device.name,
                **locality_document(result.device),
                "link_limit": result.link_limit,
                "nodes": [
                    {"node": node, **{metric: summary(rounds[metric]) for metric in METRICS}}
                    for node, rounds in result.samples.items()
                ],
                "verdict": result.verdict,
                "fastest_node": result.fastest_node,
            }
            for result in results
        ],
        "suggested_override": suggestion(results),
    }


def bench_text(results: Sequence[Result]) -> str:
    """Return a table and a conclusion for each device, followed by any suggested override."""

    def cell(values: Sequence[float]) -> str:
        return f"{statistics.median(values):.1f} ±{(max(values) - min(values)) / 2:.1f}"

    parts = []
    for result in results:
        rows = [
            (node, *(cell(rounds[metric]) for metric in METRICS))
            for node, rounds in result.samples.items()
        ]
        title = bold(f"{result.device.name}  {result.device.model or ''}")
        parts.append("\n".join((title, table(_HEADER, rows), wrap(_conclusion(result)))))
    parts.append(wrap(_UNITS))
    if override := suggestion(results):
        parts.append(f"Save this in a file, and give it to --locality:\n\n{override.rstrip()}")
    return "\n\n".join(parts)


def _conclusion(result: Result) -> str:
    """Return the verdict in words, after how much of its link's bandwidth the device reached."""
    node = result.fastest_node
    claim = numbers(result.device.numa_nodes)
    text = {
        "one-node": "There is one NUMA node, so every CPU is equally near.",
        "agrees": f"Node {node} is fastest, as the topology says.",
        "contradicts": f"Node {node} is fastest, but the topology says node {claim}.",
        "suggests": f"Its locality is unknown, and node {node} is clearly fastest.",
        "cannot-tell": "The timings cannot tell which node is nearest"
        + (f"; the topology says node {claim}." if result.device.numa_nodes else "."),
    }[result.verdict]
    if not result.link_limit:
        return text
    best = max(statistics.median(rounds[m]) for rounds in result.samples.values() for m in LOCKED)
    return (
        f"At best {best / result.link_limit:.0%} of the link's {result.link_limit:.1f} GB/s. {text}"
    )
