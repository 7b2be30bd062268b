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
    """A GPU, a NIC or a CPU that has come, gone or changed, as `watch` yields it.

    For example:

        for event in topomap.watch():
            if event.kind == "gpu" and event.action == "removed":
                print(f"{event.name} at {event.pci} is gone")
    """

    action: Literal["added", "removed", "changed"]
    kind: Literal["gpu", "nic", "cpu"]
    name: str
    pci: PciAddress | None
    cpus: CpuSet  # The CPUs near the device. For a removal, they are as they were before it.
    numa_nodes: tuple[int, ...]
    previous_cpus: CpuSet | None = None  # Only a change has these.


_Key = PciAddress | int  # A device's address, or a CPU's number.
_State = dict[_Key, Event]  # All that the machine has, each as the event that would add it.


def watch(
    timeout: float | None = None, *, interval: float = 5.0, locality: str | None = None
) -> Iterator[Event]:
    """Return an iterator over the changes from now on, for `timeout` seconds or for ever.

    The kernel's events are read directly, so udevd is not needed. They do not reach every
    container, so the machine is also read again every `interval` seconds.

        for event in topomap.watch(timeout=60):
            print(event.action, event.name)
    """

    def read() -> _State:
        return _state(load(locality=locality, opencl=False))

    # The monitor and the first reading start here, and not at the first `next`, so that nothing
    # after this call is missed.
    monitor = _start_monitor(interval)
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    return _follow(monitor, read, read(), deadline, interval)


def _start_monitor(interval: float) -> Any:
    """Return a pyudev monitor of the kernel's events, or else warn and return None."""
    try:
        import pyudev  # Only Linux has it.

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
    """Read the machine after each burst of events or each interval, and yield what has changed."""
    while (time_left := deadline - time.monotonic()) > 0:
        removed = _wait(monitor, min(time_left, interval))
        before = state
        state = read()
        yield from changes(before, state, removed)


def _wait(monitor: Any, seconds: float) -> set[_Key | None]:
    """Wait for a burst of events, and return what was removed in it, even if that is back."""
    removed: set[_Key | None] = set()
    if monitor is None:
        time.sleep(seconds)
        return removed
    end = time.monotonic() + seconds + 1
    try:
        while time.monotonic() < end:
            device = monitor.poll(seconds)
            if device is None:
                break
            seconds = _SETTLE_SECONDS
            if (device.subsystem, device.action) == ("pci", "remove"):
                removed.add(as_address(device.sys_name))
            elif (device.subsystem, device.action) == ("cpu", "offline"):
                removed.add(int(device.sys_number))
    except (OSError, ValueError):  # The socket overflowed. Reading the machine again catches up.
        pass
    return removed


def _state(machine: Machine) -> _State:
    state: _State = {}
    for cpu in machine.cpus:
        cpus = CpuSet([cpu])
        nodes = nodes_of(cpus, machine.numa_nodes)
        state[cpu] = Event(
            action="added", kind="cpu", name=f"cpu:{cpu}", pci=None, cpus=cpus, numa_nodes=nodes
        )
    for gpu in machine.gpus:
        if gpu.pci:
            state[gpu.pci] = Event(
                action="added",
                kind="gpu",
                name=gpu.name,
                pci=gpu.pci,
                cpus=gpu.cpus,
                numa_nodes=gpu.numa_nodes,
            )
    for address, name in adapters(machine).items():
        nic = machine.bus.device(address)
        state[nic.address] = Event(
            action="added",
            kind="nic",
            name=name,
            pci=nic.address,
            cpus=nic.cpus,
            numa_nodes=nic.numa_nodes,
        )
    return state


def changes(before: _State, after: _State, removed: set[_Key | None]) -> Iterator[Event]:
    """Yield the events between two states. What was `removed` and is back gets two events."""
    for key, old in before.items():
        if key not in after or key in removed:
            yield old._replace(action="removed")
    for key, new in after.items():
        if key not in before or key in removed:
            yield new
        elif new != before[key]:  # The device has other CPUs, other nodes or another name.
            yield new._replace(action="changed", previous_cpus=before[key].cpus)
