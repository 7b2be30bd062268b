"""Running processes, as a table and as JSON."""

from collections.abc import Mapping, Sequence

from topomap.model.errors import listing
from topomap.processes.sample import Load
from topomap.processes.survey import Process
from topomap.views.text import counted, table


def memory_text(process: Process) -> str:
    shares = [f"{node}:{share:.0%}" for node, share in process.memory.items() if share >= 0.005]
    return " ".join(shares) or "-"


def processes_table(
    processes: Sequence[Process], loads: Mapping[int, Load], *, fold: bool, threads: bool
) -> str:
    """With `fold`, a worker's row counts its loaders in. One with a problem keeps its own too."""
    helpers: dict[int | None, list[Process]] = {p.pid: [] for p in processes if fold}
    for process in (p for p in processes if p.worker in helpers):
        helpers[process.worker].append(process)
    rows: list[Sequence[object] | str] = []
    for worker in (p for p in processes if p.worker not in helpers):
        own = helpers.get(worker.pid, [])
        shown = [p for p in own if threads or (p.problem and not worker.problem)]
        for p in (worker, *shown):
            gpus = ",".join(device.name for device in p.devices) or "-"
            family = [p, *own] if p is worker else [p]
            figures = _figures([loads[each.pid] for each in family]) if loads else ()
            rows.append((p.pid, p.user, p.name, gpus, p.cpus, memory_text(p), *figures, p.verdict))
            rows += [f"  - {note}" for note in p.notes]
            rows += [
                f"    thread {t}: CPUs {cpus}" for t, cpus in p.thread_masks.items() if threads
            ]
            if p is worker and own:
                pids = listing([str(each.pid) for each in own], 6)
                rows.append(f"  + {counted(len(own), 'loader')}: {pids}")
    measured = ("USE", "WAIT", "THROTTLED") if loads else ()
    heads = ("PID", "USER", "COMMAND", "GPU", "CPUS", "NODE:MEMORY", *measured, "VERDICT")
    return table(heads, rows)


def _figures(loads: Sequence[Load]) -> tuple[str, ...]:
    use, wait, throttled = ([n for n in each if n is not None] for each in zip(*loads, strict=True))
    sums = (f"{sum(each):.2f}" if each else "?" for each in (use, wait))
    return *sums, f"{max(throttled):.0%}" if throttled else "?"


def process_document(
    process: Process, load: Load | None = None, *, threads: bool = False
) -> dict[str, object]:
    document = process._asdict() | {
        "devices": [device.name for device in process.devices],
        "pci": [str(device.pci) for device in process.devices if device.pci],
        "cpus": str(process.cpus),
        "threads": [{"cpus": str(cpus), "count": n} for cpus, n in process.threads.items()],
        "memory": {node: round(share, 4) for node, share in process.memory.items()},
        "thread_masks": [{"tid": t, "cpus": str(cpus)} for t, cpus in process.thread_masks.items()],
    }
    hidden = (
        "is_far",
        "shares_cores",
        "room",
        "is_placed",
        *(() if threads else ("thread_masks",)),
    )
    return {k: v for k, v in document.items() if k not in hidden} | (load._asdict() if load else {})
