"""Times transfers to one device. `bench` runs this as a fresh process for each measurement."""

import contextlib
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

from topomap.binding.masks import bind_process
from topomap.binding.memory import set_memory_policy
from topomap.model.cpuset import CpuSet
from topomap.model.errors import BindError, OpenCLError, TopomapError

_COPIES, _LAUNCHES = 7, 200


def _median_seconds(action: Callable[[], object], repeats: int) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    action()  # the first call pays for allocation and compilation
    return statistics.median(seconds() for _ in range(repeats))


def measure(selector: str, node: str, size: int) -> dict[str, float]:
    """GB/s for each kind of copy, and microseconds for a launch."""
    # Imported after binding, since they start threads and allocate.
    import numpy
    import pyopencl as cl

    from topomap.compute.errors import opencl_errors
    from topomap.compute.workspace import Workspace

    results: dict[str, float] = {}
    with Workspace(selector) as space, opencl_errors("time transfers"):
        queue, remote = space.queue, space.buffer(size)
        pattern = numpy.frombuffer(numpy.random.default_rng(0).bytes(size), numpy.uint8)
        hosts = {"locked": space.host_array(size, near=node), "ordinary": numpy.empty_like(pattern)}
        for kind, host in hosts.items():
            space.fill(remote, 0)
            host[:] = pattern
            up = _median_seconds(partial(cl.enqueue_copy, queue, remote, host), _COPIES)
            host[:] = 0
            down = _median_seconds(partial(cl.enqueue_copy, queue, host, remote), _COPIES)
            if not numpy.array_equal(host, pattern):
                raise OpenCLError(f"data from {kind} memory came back changed")
            results |= {f"to_device_{kind}": size / up / 1e9, f"to_host_{kind}": size / down / 1e9}

        space.build("kernel void count(global int *n) { n[0] += 1; }")
        kernel, tally = space.kernel("count"), numpy.zeros(1, numpy.int32)
        counter = space.buffer(tally)
        latency = _median_seconds(lambda: kernel(queue, (1,), None, counter).wait(), _LAUNCHES)
        cl.enqueue_copy(queue, tally, counter)
        if tally[0] != _LAUNCHES + 1:
            raise OpenCLError(f"{tally[0]} of {_LAUNCHES + 1} kernel launches ran")
    return results | {"launch_us": latency * 1e6}


def main(selector: str, node: str, cpus: str, memory_nodes: str, size: str) -> None:
    with os.fdopen(os.dup(1), "w") as pipe:
        os.dup2(2, 1)  # drivers print to stdout
        try:
            if bind_process(os.getpid(), CpuSet(cpus)) != CpuSet(cpus):
                raise BindError(f"the kernel did not give all of CPUs {cpus}")
            with contextlib.suppress(BindError):  # where it is refused, pages follow the CPUs
                set_memory_policy("bind", list(CpuSet(memory_nodes)))
            json.dump({"data": measure(selector, node, int(size))}, pipe)
        except (TopomapError, OSError, MemoryError) as error:
            json.dump({"error": str(error) or "out of memory"}, pipe)
