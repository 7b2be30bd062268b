"""What `--nic` exports, so that each library sends through the NICs that were chosen."""

import re
from collections.abc import Iterator

from topomap.discovery.machine import Machine
from topomap.model.errors import Notice, Notices, listing, quoted
from topomap.network.libraries import LIBRARIES, UCX, Library, ucx_has_transport
from topomap.network.nics import Network


class NicVariables:
    """The variables for a job's workers. Making this object adds the warnings to `notices`."""

    def __init__(
        self, machine: Machine, network: Network, has_peers: bool, notices: Notices
    ) -> None:
        """`has_peers` says that other processes decide for themselves, under their variables."""
        self._machine = machine
        self._network = network
        self._fabric = fabric = network.fabric
        self._notices = notices
        self._several_ports = {nic.name for nic in fabric.every if nic.port not in (None, 1)}
        self._by_nics: dict[tuple[str, ...], dict[str, str]] = {}  # what `of` has returned
        self._usable = bool(fabric.nics) and fabric.nics[0].is_named
        if not self._usable:
            notices.add("no-nic", f"no network device is chosen: {self._why_no_nic()}")
            return
        self._sets_ucx = self._should_set_ucx()
        self._for_node = self._node_variables(has_peers)
        notices.extend(self._surprises())

    def of(self, names: tuple[str, ...]) -> dict[str, str]:
        """Return the variables of a worker that has these NICs."""
        if not self._usable:
            return {}
        if names not in self._by_nics:
            variables = {"TOPOMAP_NIC": ",".join(names), **self._for_node}
            if self._sets_ucx:
                ports = [nic for name in names for nic in self._network.ports[name]]
                variables[UCX.variable] = UCX.value(ports, self._several_ports)
            self._by_nics[names] = variables
        return self._by_nics[names]

    def _why_no_nic(self) -> str:
        causes = self._fabric.causes
        if self._fabric.nics or not causes:
            return "no NIC has an interface name here, as can happen in a container"
        phrases = dict.fromkeys(f"{nic.name} is {cause}" for nic, cause in causes.items())
        return listing(list(phrases), 3)

    def _should_set_ucx(self) -> bool:
        """Say whether each worker's NICs go into UCX's variable. Warn if that would break UCX."""
        fabric = self._fabric
        first = fabric.nics[0]
        if UCX.variable in fabric.settings or first.kind not in UCX.uses:
            return False
        # What the user took from another library is no reason to keep UCX to sockets.
        by_variable = {f"left out by {library.variable}" for library in LIBRARIES}
        if not first.port and not by_variable.isdisjoint(fabric.causes.values()):
            return False
        # In the next two cases, UCX would be left with no device.
        if first.has_address is False:
            self._warn_unset(UCX, "no NIC has an address")
            return False
        in_file = self._machine.hints.settings.get("UCX_TLS")
        transports = self._machine.env.get("UCX_TLS", in_file.value if in_file else "all")
        if not ucx_has_transport(transports, first.kind):
            self._warn_unset(UCX, f"UCX_TLS={quoted(transports)} has no transport for {first.kind}")
            return False
        return True

    def _node_variables(self, has_peers: bool) -> dict[str, str]:
        """Return the variables of the libraries that need the same list in all ranks of a node."""
        fabric = self._fabric
        # Wrapper scripts often give each rank a value of its own for UCX.
        users_ucx = fabric.settings.get(UCX.variable)
        is_in_env = users_ucx is not None and self._machine.env.get(UCX.variable) == users_ucx
        variables = {}
        for library in LIBRARIES:
            applies = library.node_limit and fabric.nics[0].kind in library.uses
            if not applies or library.variable in fabric.settings:
                continue
            if obstacle := self._obstacle(library, ucx_may_differ=has_peers and is_in_env):
                self._warn_unset(library, obstacle)
            elif value := library.value(self._network.in_use, self._several_ports):
                variables[library.variable] = value
        return variables

    def _obstacle(self, library: Library, *, ucx_may_differ: bool) -> str | None:
        """Return why a library cannot be given one list for the whole node, or None if it can."""
        fabric = self._fabric
        for nic in fabric.every:
            if nic.withheld and nic.kind in library.uses:
                return f"{nic.name} is withheld, and other ranks may have other adapters"
        if ucx_may_differ and f"left out by {UCX.variable}" in fabric.causes.values():
            return f"{UCX.variable} narrows the choice, and other ranks may have other values"
        if len(self._network.in_use) > (library.node_limit or 0):
            return f"it takes at most {library.node_limit} names"
        return None

    def _warn_unset(self, library: Library, cause: str) -> None:
        self._notices.add("nic-variable-unset", f"{library.variable} is not set, since {cause}")

    def _surprises(self) -> Iterator[Notice]:
        """Yield a warning where a library will use more NICs, or fewer, than the user may think."""
        for library in LIBRARIES:
            if not library.node_limit:
                continue
            name = library.variable
            if name in self._for_node:
                if left_out := self._left_out_by(UCX.variable, library):
                    message = f"{UCX.variable} keeps {listing(left_out, 3)} out of {name} too"
                    yield Notice("nic-slow", f"{message}; set {name} yourself to use more NICs")
            elif left_out := self._left_out_by("--nics", library):
                unwanted = listing(left_out, 3)
                message = f"{name} is not set from --nics, so {unwanted} may still be used"
                yield Notice("nic-variable-unset", message)
            in_file = self._machine.hints.settings.get(name)
            if in_file and name.startswith("NCCL") and name not in self._machine.env:
                yield from _misread(name, in_file.as_read)

    def _left_out_by(self, setting: str, library: Library) -> list[str]:
        """Return the NICs that a library could use, but that a variable or an option left out."""
        return [
            nic.name
            for nic, cause in self._fabric.causes.items()
            if cause == f"left out by {setting}" and nic.kind in library.uses
        ]


def _misread(variable: str, value: str | None) -> Iterator[Notice]:
    """Yield a warning if NCCL misreads a line of its file. `value` is what NCCL reads there."""
    if value is None:
        message = (
            f"NCCL skips {variable} in its configuration file: take out the spaces or byte-order "
            "mark"
        )
        yield Notice("entry-skipped", message)
        return
    names = (entry.partition(":")[0] for entry in value.split(","))
    if odd := [quoted(name) for name in names if re.search(r"""[\s"']""", name)]:
        message = f"NCCL will not match {listing(odd, 3)} of {variable} in its configuration file"
        yield Notice(
            "entry-skipped", f"{message}: take out any spaces, quotes and Windows line endings"
        )
