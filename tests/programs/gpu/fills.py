"""Fills buffers of several sizes on a real GPU, and prints whether each came back right."""

import json

import pyopencl

import topomap

with topomap.Workspace("cuda:0") as space:
    results = [topomap.locate(space.cl_devices[0]) == topomap.load().device("cuda:0")]
    for size in (1, 127, 129, 5_000_003):
        buffer, host = space.buffer(size), space.host_array(size)
        space.fill(buffer, 0xA7)
        pyopencl.enqueue_copy(space.queue, host, buffer)
        results.append(bool((host == 0xA7).all()))
print(json.dumps(results))
