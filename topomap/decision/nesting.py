"""A share stays a share: which earlier placement, if any, a new one must stay within."""

from collections.abc import Mapping, Sequence

from topomap.decision.launchers import Rank, read_rank
from topomap.decision.state import Holder
from topomap.discovery.machine import Machine
from topomap.model.device import Device
from topomap.model.errors import ParseError
from topomap.placement.mapping import Gpus


def gpus_of(machine: Machine, holder: Holder) -> Gpus:
    """A holder's GPUs and accelerators, in its order."""
    if not any(name.startswith(("gpu:", "accel:")) for name in holder.devices):
        return ()
    known = {device.name: device for device in machine.catalog.devices}
    return tuple(known[name] for name in holder.devices if name in known)


def enclosing(
    machine: Machine,
    holders: Sequence[Holder],
    env: Mapping[str, str],
    named: Sequence[Device] | None,
    given: Rank | None,
) -> Sequence[Holder]:
    """The holders that enclose a new placement, the one to plan from first.

    `named` are the devices that it asks for, and `given` the rank in its arguments.
    Only a share confines: with none among them, plans start from the mask first found.
    """
    holders = [holder for holder in holders if not _is_peer(holder, env, given)]
    shares = (index for index, holder in enumerate(holders) if holder.is_share)
    for index in range(next(shares, len(holders)), len(holders)):
        if _has(machine, holders[index], named):
            return holders[index:]
    return ()


def _is_peer(holder: Holder, env: Mapping[str, str], given: Rank | None) -> bool:
    """A rank 0 that has started the other ranks."""
    if not holder.rank or holder.rank[0]:
        return False
    if given:
        return holder.gave_rank and given.size == holder.rank[1]
    try:
        me = read_rank(env, used=holder.launcher)
    except ParseError:
        return False
    # Lightning gives them no size. A launcher that gives one has started ranks of its own.
    return me is not None and (me.size is None or (holder.gave_rank and me.size == holder.rank[1]))


def _has(machine: Machine, holder: Holder, named: Sequence[Device] | None) -> bool:
    own = gpus_of(machine, holder)
    if named is None:  # variables that hide all its GPUs, and show others, name those
        return not own or any(gpu.visible for gpu in own) or not machine.catalog.visible

    def has(device: Device) -> bool:
        if device.kind not in ("gpu", "accelerator"):
            return not holder.cpus.isdisjoint(device.cpus)
        return any(
            gpu.name in (device.name, device.parent) or gpu.parent == device.name for gpu in own
        )

    return all(map(has, named))
