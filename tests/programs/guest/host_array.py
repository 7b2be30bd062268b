"""Prints whether a workspace's arrays land on the nodes that were asked for."""

import json
import os
import re
import warnings

import numpy

import topomap


def nodes(array):
    lines = open("/proc/self/numa_maps").read().splitlines()
    line = [line for line in lines if int(line.split()[0], 16) <= array.ctypes.data][-1]
    return int(re.search(r" N1=(\d+)|$", line)[1] or 0) >= 1024, " N2=1024" in line


with topomap.pinned("gpu:0"), topomap.Workspace("opencl:cpu") as space:
    for _ in range(4):  # These leave malloc with touched pages of node 0 to reuse.
        numpy.ones(16 << 20, "u1")
    with warnings.catch_warnings(record=True) as said:
        near, bare = (space.host_array(4 << 20, near=name) for name in ("gpu:1", "numa:2"))
    found = nodes(near)[0], nodes(bare)[1], " ".join(str(warning.message) for warning in said)
    print(json.dumps([*found, sorted(os.sched_getaffinity(0))]))
