"""Gives workers their NICs, for `--nic` and `--nics`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from topomap.decision.request import Binding
from topomap.decision.situation import Situation
from topomap.decision.variables import replaced
from topomap.discovery.machine import Machine
from topomap.environ.ownership import Environment
from topomap.model.errors import Notices
from topomap.model.network import NIC_VARIABLES
from topomap.placement.options import Options

if TYPE_CHECKING:
    from topomap.network.nics import Network

_NAMES = ("TOPOMAP_NIC", *NIC_VARIABLES)


def network_of(machine: Machine, patterns: str | Sequence[str] | None = None) -> Network:
    """Return the machine's NICs, as the user's variables and some patterns leave them."""
    from topomap.network.nics import Network  # A plain `run` needs nothing of network/.

    return Network(machine, Environment(machine.env).users, patterns)


def network_for(machine: Machine, options: Options) -> Network | None:
    """Return the same, or None if the options do not ask for NICs."""
    if not options["nic"] and options["nics"] is None:
        return None
    return network_of(machine, options["nics"])


def with_nics(
    situation: Situation, bindings: Sequence[Binding], warnings: Notices
) -> list[Binding]:
    """Return the bindings with each worker's NICs, and the variables that name them."""
    machine = situation.machine
    local = situation.rank
    network = network_for(machine, situation.options)
    if not network:
        return list(bindings)
    from topomap.network.variables import NicVariables

    ours = {address for binding in bindings for address in binding.placement.pci}
    has_other_gpus = any(gpu.pci not in ours and not gpu.withheld for gpu in machine.gpus)
    has_peers = has_other_gpus or bool(local and local.size != 1)
    values = NicVariables(machine, network, has_peers, warnings)
    warnings.extend(network.warnings(binding.placement for binding in bindings))
    result = []
    for binding in bindings:
        placement = network.give(binding.placement)
        changes, exported = replaced(binding.exported, _NAMES, values.of(placement.nics))
        changes = binding.variables | changes
        result.append(binding._replace(placement=placement, variables=changes, exported=exported))
    return result
