"""Running processes, as a table and as JSON."""

from collections.abc import Mapping, Sequence

from topomap.model.errors import listing
from topomap.processes.inspection import Process
from topomap.processes.sample import Load
from topomap.views.text import counted, table

_Row = Sequence[object] | str
_INTERNAL_FIELDS = ("is_far", "shares_cores", "room", "is_placed")  # The JSON leaves these out.


def memory_text(process: Process) -> str:
    """Return the share of a process's memory on each node, as "0:75% 1:25%"."""
    shares = [f"{node}:{share:.0%}" for node, share in process.memory.items() if share >= 0.005]
    return " ".join(shares) or "-"


def processes_table(
    processes: Sequence[Process], loads: Mapping[int, Load], *, fold: bool, threads: bool
) -> str:
    """Return the table of `ps`. With `threads`, it lists each thread's CPUs.

    With `fold`, a worker's row counts its loaders in. A loader then has a row of its own only if
    it has a problem and its worker has none, or if threads are listed.
    """
    loaders_of: dict[int | None, list[Process]] = {}
    if fold:
        loaders_of = {process.pid: [] for process in processes}
    workers = []
    for process in processes:
        if process.worker in loaders_of:
            loaders_of[process.worker].append(process)
        else:
            workers.append(process)

    rows: list[_Row] = []
    for worker in workers:
        loaders = loaders_of.get(worker.pid, [])
        rows += _rows(worker, loaders, loads, threads)
        for loader in loaders:
            if threads or (loader.problem and not worker.problem):
                rows += _rows(loader, [], loads, threads)
    measured = ("USE", "WAIT", "THROTTLED") if loads else ()
    header = ("PID", "USER", "COMMAND", "GPU", "CPUS", "NODE:MEMORY", *measured, "VERDICT")
    return table(header, rows)


def _rows(
    process: Process, loaders: Sequence[Process], loads: Mapping[int, Load], threads: bool
) -> list[_Row]:
    """Return a process's row, and the lines below it for its notes, threads and loaders."""
    gpus = ",".join(device.name for device in process.devices) or "-"
    cells = [process.pid, process.user, process.name, gpus, process.cpus, memory_text(process)]
    if loads:
        cells += _figures([loads[member.pid] for member in (process, *loaders)])
    rows: list[_Row] = [[*cells, process.verdict]]
    rows += [f"  - {note}" for note in process.notes]
    if threads:
        rows += [f"    thread {tid}: CPUs {cpus}" for tid, cpus in process.thread_masks.items()]
    if loaders:
        pids = listing([str(loader.pid) for loader in loaders], 6)
        rows.append(f"  + {counted(len(loaders), 'loader')}: {pids}")
    return rows


def _figures(loads: Sequence[Load]) -> list[str]:
    """Return the cells for the total use, the total waiting and the worst throttling."""
    uses = [load.cpu_use for load in loads if load.cpu_use is not None]
    waits = [load.run_queue_wait for load in loads if load.run_queue_wait is not None]
    throttled = [load.throttled for load in loads if load.throttled is not None]
    return [
        f"{sum(uses):.2f}" if uses else "?",
        f"{sum(waits):.2f}" if waits else "?",
        f"{max(throttled):.0%}" if throttled else "?",
    ]


def process_document(
    process: Process, load: Load | None = None, *, threads: bool = False
) -> dict[str, object]:
    """Return a process and its load as JSON data. With `threads`, it has each thread's CPUs."""
    document = process._asdict() | {
        "devices": [device.name for device in process.devices],
        "pci": [str(device.pci) for device in process.devices if device.pci],
        "cpus": str(process.cpus),
        "threads": [{"cpus": str(cpus), "count": n} for cpus, n in process.threads.items()],
        "memory": {node: round(share, 4) for node, share in process.memory.items()},
        "thread_masks": [{"tid": t, "cpus": str(cpus)} for t, cpus in process.thread_masks.items()],
    }
    for field in _INTERNAL_FIELDS:
        del document[field]
    if not threads:
        del document["thread_masks"]
    if load:
        document |= load._asdict()
    return document
