"""The jobs that job-benchmark.py times. Each process is one worker.

usage: python benchmark-jobs.py JOB HOW FOLDER CORES WORKERS

HOW says what the program itself does about pinning: nothing, select (a GPU), before or after
(calls pin() before or after its libraries have loaded and run), or pool (starts a WorkerPool).
A worker gets ready, says so in FOLDER, waits for the pipe there, and prints its steps a second.
"""

import os
import sys
import threading
import time
from pathlib import Path

JOB, HOW, FOLDER, CORES, WORKERS = sys.argv[1:]
WARM_UP, SECONDS = 0.3, 1.0


def select_through_opencl():
    import pyopencl as cl

    devices = (device for platform in cl.get_platforms() for device in platform.get_devices())
    cl.Context([next(device for device in devices if device.type & cl.device_type.GPU)])


def numpy_products():
    import numpy

    matrix = numpy.ones((400, 400))
    return lambda: matrix @ matrix


def pocl_kernel():
    import pyopencl as cl

    platform = next(each for each in cl.get_platforms() if "Portable" in each.name)
    context, items = cl.Context(platform.get_devices(cl.device_type.CPU)[:1]), 1 << 16
    source = """kernel void work(global float *out) {
        float x = get_global_id(0);
        for (int i = 0; i < 200; i++) x = x * 0.999f + 1;
        out[get_global_id(0)] = x; }"""
    kernel, queue = cl.Program(context, source).build().work, cl.CommandQueue(context)
    out = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, 4 * items)
    return lambda: kernel(queue, (items,), (64,), out).wait()


def training(batches):
    """A step of a small model, on the GPU if there is one."""
    import torch

    device = "cpu"
    if torch.cuda.is_available():
        torch.cuda.set_device(0)
        device = "cuda"
    weights = torch.zeros(1024, 256, device=device, requires_grad=True)

    def step():
        loss = (batches().to(device) @ weights - 1).square().mean()
        loss.backward()
        loss.item()

    return step


def torch_step():
    import torch

    def augmented(data=torch.randn(256, 1024)):  # noqa: B008
        for _ in range(5):
            data = (data * 0.9 + 0.1).tanh()
        return data

    return training(augmented)


def data_loader():
    import torch

    class Noise(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield torch.randn(256, 1024).sort().values

    def endless():  # It starts its loaders on first use, which is after any pin().
        yield from torch.utils.data.DataLoader(
            Noise(), None, num_workers=3, multiprocessing_context="fork"
        )

    batches = endless()
    return training(lambda: next(batches))


JOBS = {
    "numpy": numpy_products,
    "step": torch_step,
    "thread": torch_step,
    "loader": data_loader,
    "pocl": pocl_kernel,
}


def rate(step, seconds):
    start, steps = time.perf_counter(), 0
    while (took := time.perf_counter() - start) < seconds:
        step()
        steps += 1
    return steps / took


def measure(step):
    step()
    Path(FOLDER, f"ready-{os.getpid()}").touch()
    open(Path(FOLDER, "go")).close()
    rate(step, WARM_UP)
    os.write(1, b"%f\n" % rate(step, SECONDS))


def work():
    import topomap

    if HOW == "before":
        topomap.pin(cores_per_worker=int(CORES))
    step = JOBS[JOB]()
    if HOW in ("after", "select") and JOB != "loader":
        step()
    if HOW == "after":
        topomap.pin(cores_per_worker=int(CORES))
    elif HOW == "select" and JOB in ("numpy", "pocl"):
        select_through_opencl()
    if JOB == "thread":
        (thread := threading.Thread(target=measure, args=[step])).start()
        thread.join()
    else:
        measure(step)


if __name__ == "__mp_main__":  # A pool's worker runs a script's imports before it is pinned.
    __import__({"numpy": "numpy", "pocl": "pyopencl"}.get(JOB, "torch"))
elif HOW == "pool":
    from topomap import WorkerPool

    with WorkerPool(int(WORKERS), cores_per_worker=int(CORES), mp_context="spawn") as pool:
        pool.broadcast(work)
else:
    work()
