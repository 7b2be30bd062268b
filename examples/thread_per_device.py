"""Drives every OpenCL device at once, each from a thread and an array that are near it."""

from concurrent.futures import ThreadPoolExecutor

import numpy
import pyopencl as cl

import topomap

SOURCE = "kernel void twice(global float *x) { x[get_global_id(0)] *= 2; }"


def work(device: topomap.Device) -> str:
    # With slice=True, the threads of GPUs that are near the same cores each get their own.
    with topomap.pinned(device, thread=True, slice=True), topomap.Workspace(device) as space:
        data = space.host_array(1 << 20, numpy.float32)
        data += 21
        buffer = space.buffer(data)
        space.build(SOURCE)
        space.kernel("twice")(space.queue, data.shape, None, buffer)
        cl.enqueue_copy(space.queue, data, buffer)
        return f"{device.name} gave {data.min():g}, on CPUs {topomap.current_binding().cpus}"


for platform in cl.get_platforms():
    platform.get_devices()  # A driver's own threads would inherit the mask of a bound thread.
devices = [device for device in topomap.load().devices if device.opencl]
with ThreadPoolExecutor(len(devices) or 1) as pool:
    print("\n".join(pool.map(work, devices)) or "There is no OpenCL device.")
