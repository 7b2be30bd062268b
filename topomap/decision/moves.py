"""`pin PID`: the CPUs for processes that are already running."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from topomap.decision.scope import enclosing, gpus_of
from topomap.discovery.machine import Machine
from topomap.environ.state import read_state
from topomap.model.cpuset import CpuSet
from topomap.placement.mapping import Gpus
from topomap.placement.planner import Planner


class Running(Protocol):
    """What `ps` has found of a process."""

    @property
    def pid(self) -> int: ...
    @property
    def rank(self) -> int | None: ...
    @property
    def devices(self) -> Gpus: ...
    @property
    def cpus(self) -> CpuSet: ...
    @property
    def verdict(self) -> str: ...
    @property
    def shares_cores(self) -> bool: ...


def new_cpus(machine: Machine, process: Running, allowed: CpuSet, env: Mapping[str, str]) -> CpuSet:
    """Where one process should run, given its cgroup's CPUs and its variables."""
    enclosures = read_state(env).enclosures
    enclosures = enclosures if enclosures and process.cpus <= enclosures[0].cpus else ()
    enclosure = next(iter(enclosing(machine, enclosures, env, process.devices, None)), None)
    gpus = gpus_of(machine, enclosure) if enclosure and enclosure.is_share else ()
    has_whole_share = (
        enclosure and gpus and process.cpus == enclosure.cpus and not enclosure.sharing
    )
    if process.verdict == "local" and not has_whole_share:
        return process.cpus  # Its mask may be one rank's share, which must not grow.
    cpus = (allowed & enclosure.cpus or allowed) if enclosure else allowed
    planner = Planner(machine, cpus, isolated=enclosure is not None)
    return planner.place([process.devices], slices=gpus or None)[0].cpus


def divide(
    machine: Machine,
    server: Running,
    workers: Sequence[Running],
    allowed: CpuSet,
    env: Mapping[str, str],
) -> dict[int, CpuSet]:
    """Each worker's share of a server's cores, by process. Empty if they already have their own."""
    held = CpuSet().union(*(worker.cpus for worker in workers))
    uses = sum(bool(core & worker.cpus) for worker in workers for core in machine.cores)
    are_apart = uses == sum(bool(core & held) for core in machine.cores)
    are_placed = are_apart or all(worker.shares_cores for worker in workers)
    if len(workers) < 2 or (are_placed and all(w.verdict in ("local", "unknown") for w in workers)):
        return {}
    own = (held | server.cpus) & allowed
    share = next((h for h in read_state(env).enclosures if h.is_share and own <= h.cpus), None)
    if all(own & device.cpus for worker in workers for device in worker.devices):
        allowed = own
    elif share:
        allowed = allowed & share.cpus
    ordered = sorted(workers, key=lambda w: ([str(d.pci) for d in w.devices], w.rank or 0, w.pid))
    planner = Planner(machine, allowed, isolated=allowed == own != machine.cpus)
    plan = planner.place([worker.devices for worker in ordered])
    return {worker.pid: placement.cpus for worker, placement in zip(ordered, plan, strict=True)}
