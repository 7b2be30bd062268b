"""A kernel that doubles numbers, and a check of its result."""

import numpy
import pyopencl as cl

DOUBLE = "kernel void twice(global int *x) { x[get_global_id(0)] *= 2; }"


def doubled(space, queue):
    """Run DOUBLE, which `space` has built, and return whether its result is right."""
    values = numpy.arange(1000, dtype=numpy.int32)
    buffer = space.buffer(values)
    event = space.kernel("twice")(queue, values.shape, None, buffer)
    cl.enqueue_copy(queue, values, buffer)
    assert event.profile.end >= event.profile.start
    return values.tolist() == list(range(0, 2000, 2))
