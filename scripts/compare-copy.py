#!/usr/bin/env python3
"""Sets `topomap bench` and `Workspace.host_array` beside plain pyopencl, on the first GPU."""

import json
import statistics
import subprocess
import sys
import time

import numpy
import pyopencl as cl

import topomap

SIZE = 256 << 20

gpu = next(d for p in cl.get_platforms() for d in p.get_devices(cl.device_type.GPU))
context = cl.Context([gpu])
queue = cl.CommandQueue(context)
locked = cl.Buffer(context, cl.mem_flags.ALLOC_HOST_PTR, SIZE)
host, _ = cl.enqueue_map_buffer(queue, locked, cl.map_flags.WRITE, 0, (SIZE,), numpy.uint8)
remote = cl.Buffer(context, cl.mem_flags.READ_WRITE, SIZE)


def speed(target, source, queue=queue):
    start = time.perf_counter()
    cl.enqueue_copy(queue, target, source)
    return SIZE / (time.perf_counter() - start) / 1e9


bench = subprocess.check_output([sys.executable, "-m", "topomap", "bench", "gpu:0", "--json"])
nodes = json.loads(bench)["devices"][0]["nodes"]
for metric, ends in (("to_device_locked", (remote, host)), ("to_host_locked", (host, remote))):
    plain = statistics.median(speed(*ends) for _ in range(21))
    ours = max(node[metric]["median"] for node in nodes)
    print(f"{metric}: bench {ours:.1f} GB/s, plain {plain:.1f} GB/s, {ours / plain:.0%}")

with topomap.Workspace(gpu) as space:
    own = space.buffer(SIZE), space.host_array(SIZE)
    for name, way in (("to the device", 1), ("to the host", -1)):
        rounds = [
            (speed(*own[::way], space.queue), speed(*(remote, host)[::way])) for _ in range(21)
        ]
        ours, plain = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: host_array {ours:.1f} GB/s, plain {plain:.1f} GB/s, {ours / plain:.0%}")
