"""mpirun --bind-to none -n 2 python examples/mpi_opencl.py

Each rank squares its part of some numbers on its own OpenCL device, and MPI adds up the results.
"""

import sys

import numpy
import pyopencl
from mpi4py import MPI

import topomap

placement = topomap.pin()  # This rank moves to the cores near its GPU.
device = topomap.cl_device()
context = pyopencl.Context([device])
queue = pyopencl.CommandQueue(context)

world = MPI.COMM_WORLD
values = numpy.arange(world.rank, 64, world.size, dtype=numpy.int32)
flags = pyopencl.mem_flags.READ_WRITE | pyopencl.mem_flags.COPY_HOST_PTR
buffer = pyopencl.Buffer(context, flags, hostbuf=values)
source = "kernel void square(global int *x) { x[get_global_id(0)] *= x[get_global_id(0)]; }"
pyopencl.Program(context, source).build().square(queue, values.shape, None, buffer)
pyopencl.enqueue_copy(queue, values, buffer)

total, name = world.allreduce(int(values.sum())), topomap.locate(device).name
sys.stdout.write(f"rank {world.rank} on {name}: sum {total}, CPUs {placement.cpus}\n")
