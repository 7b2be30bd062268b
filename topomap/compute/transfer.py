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

# How many times each is timed.
_COPIES = 7
_LAUNCHES = 200


def _median_seconds(action: Callable[[], object], repeats: int) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    action()  # The first call pays for allocation and compilation, so it is not timed.
    return statistics.median(seconds() for _ in range(repeats))


def measure(selector: str, node: str, size: int) -> dict[str, float]:
    """Return the GB/s of each kind of copy, and the microseconds that a kernel launch takes."""
    # numpy and pyopencl start threads and allocate, so they are imported after the binding.
    import numpy
    import pyopencl as cl

    from topomap.compute.errors import opencl_errors
    from topomap.compute.workspace import Workspace

    results: dict[str, float] = {}
    with Workspace(selector) as space, opencl_errors("time transfers"):
        queue = space.queue
        on_device = space.buffer(size)
        pattern = numpy.frombuffer(numpy.random.default_rng(0).bytes(size), numpy.uint8)
        hosts = {"locked": space.host_array(size, near=node), "ordinary": numpy.empty_like(pattern)}
        for kind, on_host in hosts.items():
            space.fill(on_device, 0)
            on_host[:] = pattern
            up = _median_seconds(partial(cl.enqueue_copy, queue, on_device, on_host), _COPIES)
            on_host[:] = 0
            down = _median_seconds(partial(cl.enqueue_copy, queue, on_host, on_device), _COPIES)
            if not numpy.array_equal(on_host, pattern):
                raise OpenCLError(f"data from {kind} memory came back changed")
            results[f"to_device_{kind}"] = size / up / 1e9
            results[f"to_host_{kind}"] = size / down / 1e9

        space.build("kernel void count(global int *n) { n[0] += 1; }")
        kernel = space.kernel("count")
        tally = numpy.zeros(1, numpy.int32)
        counter = space.buffer(tally)
        latency = _median_seconds(lambda: kernel(queue, (1,), None, counter).wait(), _LAUNCHES)
        cl.enqueue_copy(queue, tally, counter)
        if tally[0] != _LAUNCHES + 1:
            raise OpenCLError(f"{tally[0]} of {_LAUNCHES + 1} kernel launches ran")
    return results | {"launch_us": latency * 1e6}


def main(selector: str, node: str, cpus: str, memory_nodes: str, size: str) -> None:
    """Bind this process, measure, and print the figures or the error as JSON."""
    with os.fdopen(os.dup(1), "w") as pipe:
        os.dup2(2, 1)  # Drivers print to stdout, which would spoil the JSON.
        try:
            if bind_process(os.getpid(), CpuSet(cpus)) != CpuSet(cpus):
                raise BindError(f"the kernel did not give all of CPUs {cpus}")
            with contextlib.suppress(BindError):  # Without a policy, pages follow the CPUs.
                set_memory_policy("bind", list(CpuSet(memory_nodes)))
            json.dump({"data": measure(selector, node, int(size))}, pipe)
        except (TopomapError, OSError, MemoryError) as error:
            json.dump({"error": str(error) or "out of memory"}, pipe)
