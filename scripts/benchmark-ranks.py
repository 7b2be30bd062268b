"""The jobs of four ranks with which job-benchmark.py compares shared cores with own ones.

usage: torchrun --nproc-per-node 4 benchmark-ranks.py JOB HOW SOCKET ...
       python benchmark-ranks.py topomap ARGUMENT...

A host need not have four GPUs. topomap is shown a built machine with this host's CPUs on one
socket, and four GPUs near them. It decides and binds as it always does. The second form is the
`topomap` command on that machine. HOW and SOCKET are as in benchmark-jobs.py.
"""

import contextlib
import io
import multiprocessing
import os
import socket
import sys
import time

import topomap
from topomap.binding.apply import Applier
from topomap.cli.main import main
from topomap.testing import build

RANKS, CPUS = 4, os.cpu_count()
EACH = max(CPUS // RANKS, 1)
WARM_UP, SECONDS = 0.2, 0.8


def use_built_machine():
    shape = {"packages": 1, "cores_per_node": CPUS, "threads_per_core": 1, "gpus": RANKS}
    source = build(opencl=False, **shape).load().source
    sys.modules["topomap.discovery.load"].open_live = lambda: source._replace(env=dict(os.environ))
    Applier.check = lambda self, machine: None


def spend(seconds):
    """Keep a CPU busy for this much of the thread's own time."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def batches(pictures, loaders):
    """Return a function that waits for the next batch, for which a loader decodes some JPEGs."""
    import numpy
    import torch
    from PIL import Image

    noise = numpy.random.default_rng(0).integers(0, 255, (40, 50, 3), numpy.uint8)
    Image.fromarray(noise).resize((500, 400)).save(jpeg := io.BytesIO(), "JPEG")

    class Decoded(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                files = (io.BytesIO(jpeg.getvalue()) for _ in range(pictures))
                decoded = [Image.open(file).resize((224, 224)) for file in files]
                yield torch.from_numpy(numpy.array(decoded[-1]))

    options = {"num_workers": loaders, "multiprocessing_context": "fork"}
    return iter(torch.utils.data.DataLoader(Decoded(), None, **options)).__next__


def even(rank):
    """Every rank does the same work on its OpenMP threads."""
    import torch

    data = torch.randn(256, 1024)
    return lambda: [(data * 0.9 + 0.1).tanh() for _ in range(5)]


def training(rank):
    next_batch = batches(6, 2 * EACH)
    return lambda: (next_batch(), spend(0.006))


def heavy_rank(rank):
    """Rank 0 has twice the loading to do."""
    return batches(12 if rank else 24, 2 * EACH)


def rank_0_alone(rank):
    """Rank 0 runs a pool while the others wait."""
    if rank:
        return lambda: None
    pool = multiprocessing.get_context("fork").Pool(CPUS)
    return lambda: pool.map(spend, [0.01] * 4 * CPUS, chunksize=1)


def decoding(rank):
    """Rank 0 launches small kernels, and does not wait for the others, which crowd the CPUs."""
    import torch

    if rank:
        return batches(12, 3 * EACH)
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    layer = torch.nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).to(device)
    token = torch.randn(1, 1, 128, device=device)
    return torch.no_grad()(lambda: model(token).sum().item())


JOBS = {job.__name__: job for job in (even, training, heavy_rank, rank_0_alone, decoding)}


def rate(step, seconds, in_step):
    import torch.distributed

    torch.distributed.barrier()
    start, steps, is_over = time.perf_counter(), 0, torch.zeros(1)
    while not is_over:
        step()
        steps += 1
        is_over[0] = time.perf_counter() - start > seconds
        if in_step:
            torch.distributed.all_reduce(is_over)
    return steps / (time.perf_counter() - start)


def work(job, how, address):
    if how == "before":
        topomap.pin()
    import torch.distributed

    rank, in_step = int(os.environ["LOCAL_RANK"]), job != "decoding"
    if how == "select":
        # The hook pins the rank first. PyTorch then finds that the host has no such GPU.
        with contextlib.suppress(AttributeError, RuntimeError):
            torch.cuda.set_device(rank)
    if how != "nothing" and topomap.current_placement().devices != (f"gpu:{rank}",):
        sys.exit(f"rank {rank} was not pinned")
    torch.distributed.init_process_group("gloo")
    step = JOBS[job](rank)
    step()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        for _ in connection.makefile():
            rate(step, WARM_UP, in_step)
            steps = rate(step, SECONDS, in_step)
            connection.sendall(b"%f\n" % (0 if rank else steps))  # Only rank 0's speed counts.


if __name__ == "__main__":
    use_built_machine()
    if sys.argv[1] == "topomap":
        sys.exit(main(sys.argv[2:]))
    work(*sys.argv[1:4])
