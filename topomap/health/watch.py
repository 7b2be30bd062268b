"""Follows GPUs, NICs and CPUs as they come and go."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from topomap.discovery.interconnect import adapters
from topomap.discovery.load import load
from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress, as_address
from topomap.model.cpuset import CpuSet
from topomap.model.errors import TopomapWarning
from topomap.model.parts import nodes_of

_SETTLE_SECONDS = 0.2


class Event(NamedTuple):
    action: Literal["added", "removed", "changed"]
    kind: Literal["gpu", "nic", "cpu"]
    name: str
    pci: PciAddress | None
    cpus: CpuSet  # near it; for a removal, as they were
    numa_nodes: tuple[int, ...]
    previous_cpus: CpuSet | None = None  # for a change


_Key = PciAddress | int  # a device, or a CPU
_State = dict[_Key, Event]


def watch(
    timeout: float | None = None, *, interval: float = 5.0, locality: str | None = None
) -> Iterator[Event]:
    """Changes from now on, for `timeout` seconds or for ever.

    The kernel's events are read directly, so udevd is not needed. They do not reach every
    container, so the machine is also read again every `interval` seconds.
    """

    def read() -> _State:
        return _state(load(locality=locality, opencl=False))

    # Both start here, not at the first `next`, so that nothing after this call is missed.
    monitor = _start_monitor(interval)
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    return _follow(monitor, read, read(), deadline, interval)


def _start_monitor(interval: float) -> Any:
    try:
        import pyudev

        monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
        for subsystem in ("pci", "cpu", "net", "infiniband"):
            monitor.filter_by(subsystem)
        monitor.start()
    except (ImportError, OSError, ValueError) as error:  # pyudev raises EINVAL as a ValueError
        message = f"no hot-plug events ({error}), so changes show within {interval:g} s"
        warnings.warn(message, TopomapWarning, stacklevel=3)
        return None
    return monitor


def _follow(
    monitor: Any, read: Callable[[], _State], state: _State, deadline: float, interval: float
) -> Iterator[Event]:
    while (left := deadline - time.monotonic()) > 0:
        went = _wait(monitor, min(left, interval))
        before, state = state, read()
        yield from changes(before, state, went)


def _wait(monitor: Any, seconds: float) -> set[_Key | None]:
    """Wait for a burst of events. Returns what went away in it, even if it is back."""
    went: set[_Key | None] = set()
    if monitor is None:
        time.sleep(seconds)
        return went
    end = time.monotonic() + seconds + 1
    try:
        while time.monotonic() < end and (device := monitor.poll(seconds)) is not None:
            seconds = _SETTLE_SECONDS
            if (device.subsystem, device.action) == ("pci", "remove"):
                went.add(as_address(device.sys_name))
            elif (device.subsystem, device.action) == ("cpu", "offline"):
                went.add(int(device.sys_number))
    except (OSError, ValueError):  # the socket overflowed; reading the machine again catches up
        pass
    return went


def _state(machine: Machine) -> _State:
    state: _State = {}
    for cpu in machine.cpus:
        cpus = CpuSet([cpu])
        state[cpu] = Event(
            "added", "cpu", f"cpu:{cpu}", None, cpus, nodes_of(cpus, machine.numa_nodes)
        )
    for gpu in machine.gpus:
        if gpu.pci:
            state[gpu.pci] = Event("added", "gpu", gpu.name, gpu.pci, gpu.cpus, gpu.numa_nodes)
    for address, name in adapters(machine).items():
        pci = machine.bus.device(address)
        state[pci.address] = Event("added", "nic", name, pci.address, pci.cpus, pci.numa_nodes)
    return state


def changes(before: _State, after: _State, went: set[_Key | None]) -> Iterator[Event]:
    for key, old in before.items():
        if key not in after or key in went:
            yield old._replace(action="removed")
    for key, new in after.items():
        if key not in before or key in went:
            yield new
        elif new != before[key]:  # its CPUs, its nodes or its name
            yield new._replace(action="changed", previous_cpus=before[key].cpus)
