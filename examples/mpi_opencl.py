"""mpirun --bind-to none -n 2 python examples/mpi_opencl.py"""

import sys

import numpy
import pyopencl

import topomap

# The pin chooses this rank's GPU. With no GPU, the workspace takes the only OpenCL device.
with topomap.Workspace(pin=True) as space:
    space.build("kernel void square(global int *x) { x[get_global_id(0)] *= x[get_global_id(0)]; }")
    values = space.host_array(64, numpy.int32)
    values[:] = range(64)
    buffer = space.buffer(values)
    space.kernel("square")(space.queue, values.shape, None, buffer)
    pyopencl.enqueue_copy(space.queue, values, buffer)
    rank, cpus, device = space.placement.rank, space.placement.cpus, space.devices[0].name
    sys.stdout.write(f"rank {rank} on {device}: sum {values.sum()}, CPUs {cpus}\n")
