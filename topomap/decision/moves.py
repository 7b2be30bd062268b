"""`pin PID`: the CPUs for processes that are already running."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from topomap.decision.enclosures import enclosing, gpus_of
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
    """Return where one process should run, given its cgroup's CPUs and its variables."""
    enclosures = read_state(env).enclosures
    if enclosures and not process.cpus <= enclosures[0].cpus:  # It has been moved since.
        enclosures = ()
    around = enclosing(machine, enclosures, env, process.devices, None)
    outer = around[0] if around else None
    gpus = gpus_of(machine, outer) if outer and outer.is_share else ()
    has_whole_share = outer and gpus and process.cpus == outer.cpus and not outer.sharing
    if process.verdict == "local" and not has_whole_share:
        return process.cpus  # Its mask may be one rank's share, which must not grow.
    if outer:
        allowed = allowed & outer.cpus or allowed
    planner = Planner(machine, allowed, isolated=outer is not None)
    return planner.place([process.devices], slices=gpus or None)[0].cpus


def divide(
    machine: Machine,
    server: Running,
    workers: Sequence[Running],
    allowed: CpuSet,
    env: Mapping[str, str],
) -> dict[int, CpuSet]:
    """Return each worker's share of a server's cores, by process, or nothing if all is well."""
    if len(workers) < 2 or _are_well_placed(machine, workers):
        return {}
    in_use = CpuSet().union(server.cpus, *(worker.cpus for worker in workers)) & allowed
    shares = (outer for outer in read_state(env).enclosures if outer.is_share)
    share = next((share for share in shares if in_use <= share.cpus), None)
    # The job keeps to the CPUs that it has, if some of those are near each of its GPUs.
    if all(in_use & device.cpus for worker in workers for device in worker.devices):
        allowed = in_use
    elif share:
        allowed &= share.cpus

    def order(worker: Running) -> tuple[list[str], int, int]:
        return [str(device.pci) for device in worker.devices], worker.rank or 0, worker.pid

    ordered = sorted(workers, key=order)
    was_given_these = allowed == in_use and in_use != machine.cpus
    planner = Planner(machine, allowed, isolated=was_given_these)
    plan = planner.place([worker.devices for worker in ordered])
    return {worker.pid: placement.cpus for worker, placement in zip(ordered, plan, strict=True)}


def _are_well_placed(machine: Machine, workers: Sequence[Running]) -> bool:
    """Whether no worker is far from its GPU, and they have own cores or share them on purpose."""
    users = (sum(bool(core & worker.cpus) for worker in workers) for core in machine.cores)
    are_apart = all(count <= 1 for count in users)
    are_near = all(worker.verdict in ("local", "unknown") for worker in workers)
    return are_near and (are_apart or all(worker.shares_cores for worker in workers))
