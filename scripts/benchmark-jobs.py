"""The jobs that job-benchmark.py times. Each process is one worker.

usage: python benchmark-jobs.py JOB HOW SOCKET CORES WORKERS

HOW says what the program itself does about pinning: nothing, select (a GPU), before or after
(calls pin() before or after its libraries have loaded and run), or pool (starts a WorkerPool).
A worker gets ready and connects to SOCKET. For each line that it reads there, it measures itself
and answers with its steps a second.
"""

import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

JOB, HOW, SOCKET, CORES, WORKERS = sys.argv[1:]
WARM_UP, SECONDS = 0.2, 0.5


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


def tensor_operations():
    import torch

    data = torch.randn(256, 1024)

    def augmented():
        values = data
        for _ in range(5):
            values = (values * 0.9 + 0.1).tanh()
        return values

    return augmented


def torch_step():
    return training(tensor_operations())


def numba_loop():
    import numba
    import numpy

    @numba.njit(parallel=True)
    def total(values):
        result = 0.0
        for i in numba.prange(values.size):
            result += numpy.tanh(values[i])
        return result

    ones = numpy.ones(1 << 16)
    return lambda: total(ones)


def sixteen_tasks(task):
    from joblib import Parallel, delayed

    # The workers must outlast the other routes' turns.
    parallel = Parallel(n_jobs=-1, idle_worker_timeout=3600)
    return lambda: parallel(delayed(task)(seed) for seed in range(16))


def fit(seed):
    import numpy
    from sklearn.ensemble import HistGradientBoostingRegressor

    data = numpy.random.default_rng(seed).random((2000, 10))
    HistGradientBoostingRegressor(max_iter=10).fit(data, data.sum(axis=1))


def tensor_task(seed):
    step = tensor_operations()
    for _ in range(10):
        step()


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
    "pocl": pocl_kernel,
    "step": torch_step,
    "loader": data_loader,
    "request": tensor_operations,  # They run on a second thread, as in a server.
    "count": tensor_operations,  # The program asks for a thread for each of the machine's CPUs.
    "tensors": tensor_operations,
    "numba": numba_loop,
    "joblib": lambda: sixteen_tasks(fit),
    "joblib-torch": lambda: sixteen_tasks(tensor_task),
}
MODULES = {"numpy": "numpy", "pocl": "pyopencl", "numba": "numba", "joblib": "joblib"}


def rate(step, seconds):
    start, steps = time.perf_counter(), 0
    while (took := time.perf_counter() - start) < seconds:
        step()
        steps += 1
    return steps / took


def serve(step):
    step()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(SOCKET)
        for _ in connection.makefile():
            rate(step, WARM_UP)
            connection.sendall(b"%f\n" % rate(step, SECONDS))


def select_gpu():
    if torch := sys.modules.get("torch"):
        torch.cuda.set_device(0)
    else:
        select_through_opencl()


def work():
    import topomap

    requests = ThreadPoolExecutor(1)

    def call(function, *arguments):
        if JOB == "request":
            return requests.submit(function, *arguments).result()
        return function(*arguments)

    if HOW == "before":
        topomap.pin(cores_per_worker=int(CORES))
    step = JOBS[JOB]()
    if HOW in ("after", "select") and JOB != "loader":
        call(step)
    if HOW == "after":
        topomap.pin(cores_per_worker=int(CORES))
    elif HOW == "select":
        select_gpu()
    if JOB == "count":
        sys.modules["torch"].set_num_threads(os.cpu_count())
    call(serve, step)


if __name__ == "__mp_main__":  # A pool's worker runs a script's imports before it is pinned.
    __import__(MODULES.get(JOB, "torch"))
elif HOW == "pool":
    from topomap import WorkerPool

    with WorkerPool(int(WORKERS), cores_per_worker=int(CORES), mp_context="spawn") as pool:
        pool.broadcast(work)
else:
    work()
