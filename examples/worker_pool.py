"""python examples/worker_pool.py"""

import numpy
import pyopencl

import topomap


def sum_of_squares(count):
    with topomap.Workspace() as space:  # this worker's GPU, from TOPOMAP_DEVICE
        space.build("kernel void fill(global int *x) { int i = get_global_id(0); x[i] = i * i; }")
        values = numpy.empty(count, numpy.int32)
        buffer = space.buffer(values.nbytes)
        space.kernel("fill")(space.queue, values.shape, None, buffer)
        pyopencl.enqueue_copy(space.queue, values, buffer)
    me = topomap.current_placement()
    return f"rank {me.rank} on {space.devices[0].name}: sum {values.sum()}, CPUs {me.cpus}"


if __name__ == "__main__":
    with topomap.WorkerPool(mp_context="spawn") as pool:
        print(*pool.broadcast(sum_of_squares, 64), sep="\n")
