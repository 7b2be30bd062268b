"""What `--nic` exports, so that each library sends through the NICs that were chosen."""

import re
from collections.abc import Iterator

from topomap.discovery.machine import Machine
from topomap.model.errors import Notice, Notices, listing, quoted
from topomap.model.network import Nic
from topomap.network.libraries import LIBRARIES, UCX, Library, ucx_has_transport
from topomap.network.nics import Network


class NicVariables:
    def __init__(
        self, machine: Machine, network: Network, has_peers: bool, notices: Notices
    ) -> None:
        """`has_peers`: other processes may decide for themselves, under their own variables."""
        self._network, fabric = network, network.fabric
        self._several_ports = {nic.name for nic in fabric.every if nic.port not in (None, 1)}
        self._known: dict[tuple[str, ...], dict[str, str]] = {}
        self._for_node: dict[str, str] = {}
        self._usable = bool(fabric.nics) and fabric.nics[0].is_named
        if not self._usable:
            causes = list(dict.fromkeys(f"{n.name} is {why}" for n, why in fabric.causes.items()))
            cause = listing(causes, 3) if causes and not fabric.nics else "none has a name here"
            notices.add("no-nic", f"no network device is chosen: {cause}")
            return
        kind = fabric.nics[0].kind
        unset = [each for each in LIBRARIES if each.variable not in fabric.settings]
        # What the user took from another library is no reason to keep UCX to sockets.
        others = {f"left out by {each.variable}" for each in LIBRARIES}
        demoted = not fabric.nics[0].port and not others.isdisjoint(fabric.causes.values())
        self._sets_ucx = UCX in unset and kind in UCX.uses and not demoted
        transports = machine.hints.settings.get("UCX_TLS")
        tls = machine.env.get("UCX_TLS", transports.value if transports else "all")

        def unset_since(library: Library, cause: str) -> None:
            notices.add("nic-variable-unset", f"{library.variable} is not set, since {cause}")

        # In these two cases, UCX would be left with no device.
        if self._sets_ucx and fabric.nics[0].has_address is False:
            unset_since(UCX, "no NIC has an address")
            self._sets_ucx = False
        if self._sets_ucx and not ucx_has_transport(tls, kind):
            unset_since(UCX, f"UCX_TLS={quoted(tls)} has no transport for {kind}")
            self._sets_ucx = False
        # Wrapper scripts often give each rank its own.
        users = fabric.settings.get(UCX.variable)
        own_ucx = has_peers and users is not None and machine.env.get(UCX.variable) == users
        for library in (each for each in unset if each.node_limit and kind in each.uses):
            if obstacle := self._obstacle(library, own_ucx):
                unset_since(library, obstacle)
            elif value := library.value(network.in_use, self._several_ports):
                self._for_node[library.variable] = value
        notices.extend(self._surprises(machine))

    def _surprises(self, machine: Machine) -> Iterator[Notice]:
        """Where a library will use more NICs, or fewer, than the user may think."""
        causes = self._network.fabric.causes
        for library in (each for each in LIBRARIES if each.node_limit):
            name, is_set = library.variable, library.variable in self._for_node
            cause = f"left out by {UCX.variable if is_set else '--nics'}"
            left = [n.name for n, why in causes.items() if why == cause and n.kind in library.uses]
            if left and is_set:
                message = f"{UCX.variable} keeps {listing(left, 3)} out of {name} too"
                yield Notice("nic-slow", f"{message}; set that yourself to use more")
            elif left:
                message = f"{name} is not set from --nics, so {listing(left, 3)} may still be used"
                yield Notice("nic-variable-unset", message)
            if name not in machine.env and (setting := machine.hints.settings.get(name)):
                yield from _misread(name, setting.as_read) if name.startswith("NCCL") else ()

    def _obstacle(self, library: Library, own_ucx: bool) -> str | None:
        """Why one list for the whole node cannot be given."""
        fabric = self._network.fabric
        if withheld := [
            nic.name for nic in fabric.every if nic.withheld and nic.kind in library.uses
        ]:
            return f"{withheld[0]} is withheld, and other ranks may have other adapters"
        if own_ucx and f"left out by {UCX.variable}" in fabric.causes.values():
            return f"{UCX.variable} narrows the choice, and other ranks may have other values"
        if len(self._network.in_use) > (library.node_limit or 0):
            return f"it takes at most {library.node_limit} names"
        return None

    def of(self, names: tuple[str, ...]) -> dict[str, str]:
        """The variables of a worker that has these NICs."""
        if self._usable and names not in self._known:
            ports: list[Nic] = [nic for name in names for nic in self._network.ports[name]]
            own = {UCX.variable: UCX.value(ports, self._several_ports)} if self._sets_ucx else {}
            self._known[names] = {"TOPOMAP_NIC": ",".join(names), **self._for_node, **own}
        return self._known.get(names, {})


def _misread(variable: str, value: str | None) -> Iterator[Notice]:
    """`value` is as NCCL reads it from its file."""
    if value is None:
        message = f"NCCL skips {variable} in its file: take out the spaces or byte-order mark"
        yield Notice("entry-skipped", message)
        return
    names = (entry.partition(":")[0] for entry in value.split(","))
    if odd := [quoted(name) for name in names if re.search(r"""[\s"']""", name)]:
        message = f"NCCL will not match {listing(odd, 3)} of {variable} in its file"
        yield Notice("entry-skipped", f"{message}: it keeps spaces, quotes and, before 2.30, a CR")
