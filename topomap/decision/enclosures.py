"""Which of the placements that a process has inherited confine a new one."""

from collections.abc import Mapping, Sequence

from topomap.discovery.machine import Machine
from topomap.environ.launchers import Rank, read_rank
from topomap.environ.state import Enclosure
from topomap.model.device import Device
from topomap.model.errors import ParseError
from topomap.placement.mapping import Gpus


def enclosing(
    machine: Machine,
    enclosures: Sequence[Enclosure],
    env: Mapping[str, str],
    named: Sequence[Device] | None,
    given_rank: Rank | None,
) -> Sequence[Enclosure]:
    """Return the enclosures around a new placement, starting with the one to plan from.

    `named` are the devices that the process asks for, and `given_rank` is the rank in its
    arguments. Only a share confines: with none, plans start from the mask first found.
    """
    others = [outer for outer in enclosures if not _is_peer(outer, env, given_rank)]
    shares = (index for index, outer in enumerate(others) if outer.is_share)
    for index in range(next(shares, len(others)), len(others)):
        if _has_devices(machine, others[index], named):
            return others[index:]
    return ()


def computing_devices(names: Sequence[str]) -> tuple[str, ...]:
    """Return those of a placement's devices that compute, and are not NICs or sets of CPUs."""
    return tuple(name for name in names if name.startswith(("gpu:", "accel:", "opencl")))


def gpus_of(machine: Machine, enclosure: Enclosure) -> Gpus:
    """Return an enclosure's GPUs, accelerators and OpenCL devices, in its order."""
    if not computing_devices(enclosure.devices):
        return ()
    needs_drivers = any(name.startswith("opencl") for name in enclosure.devices)
    devices = machine.devices if needs_drivers else machine.catalog.devices
    known = {device.name: device for device in devices}
    return tuple(known[name] for name in enclosure.devices if name in known)


def _is_peer(enclosure: Enclosure, env: Mapping[str, str], given_rank: Rank | None) -> bool:
    """Whether the enclosure is a rank 0's, which has started this process as another rank."""
    if not enclosure.rank:
        return False
    number, size = enclosure.rank
    if number != 0:
        return False
    if given_rank:
        return enclosure.gave_rank and given_rank.size == size
    try:
        local = read_rank(env, used=enclosure.launcher)
    except ParseError:
        return False
    # Lightning gives its ranks no size. A launcher that gives one has started ranks of its own.
    return local is not None and (
        local.size is None or (enclosure.gave_rank and local.size == size)
    )


def _has_devices(machine: Machine, enclosure: Enclosure, named: Sequence[Device] | None) -> bool:
    """Whether an enclosure has the devices that are named, or with none, any that is visible."""
    own = gpus_of(machine, enclosure)
    if named is None:
        return not own or any(gpu.visible for gpu in own) or not machine.catalog.visible

    def has(device: Device) -> bool:
        if device.kind not in ("gpu", "accelerator"):
            return not enclosure.cpus.isdisjoint(device.cpus)
        # A GPU and its partitions stand for each other.
        return any(
            gpu.name in (device.name, device.parent) or gpu.parent == device.name for gpu in own
        )

    return all(map(has, named))
