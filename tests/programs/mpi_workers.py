"""Prints the CPUs of an MPI worker that selects GPU 1, as TensorRT-LLM's do.

With the argument `spawn` it starts that worker itself. Otherwise each rank selects its own GPU.
"""

import json
import os
import sys

import torch


def serve(gpu):
    torch.cuda.set_device(gpu)
    return sorted(os.sched_getaffinity(0))


if __name__ == "__main__":
    if sys.argv[1:] == ["spawn"]:
        from mpi4py.futures import MPIPoolExecutor

        with MPIPoolExecutor(1) as pool:
            print(json.dumps(pool.submit(serve, 1).result()))
    else:
        rank = int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"])
        print(json.dumps([rank, serve(1 - rank)]) + "\n", end="")
