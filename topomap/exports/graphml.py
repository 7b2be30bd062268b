"""The graph as GraphML."""

import networkx

from topomap.discovery.machine import Machine
from topomap.model.errors import Notices


def graphml(machine: Machine, notices: Notices) -> str:
    """Return `machine.graph` as the text of a GraphML file."""
    graph = machine.graph.copy()
    for _, data in graph.nodes(data=True):
        # GraphML has numbers and strings, and no null.
        plain = {k: v if isinstance(v, int) else str(v) for k, v in data.items() if v is not None}
        data.clear()
        data.update(plain)
    return "\n".join(networkx.generate_graphml(graph))
