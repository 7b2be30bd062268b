"""python examples/ray_actors.py"""

import os

import ray

import topomap

WORKERS = 2


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self, rank):
        if ray.get_gpu_ids():  # Ray shows an actor only its own GPU, and tells it no rank
            topomap.pin(slice=True)
        else:
            topomap.pin(rank=rank, size=WORKERS)

    def cpus(self):
        return topomap.CpuSet(os.sched_getaffinity(0))


ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
gpus_each = min(1, ray.cluster_resources().get("GPU", 0) // WORKERS)
workers = [Worker.options(num_gpus=gpus_each).remote(rank) for rank in range(WORKERS)]
for rank, cpus in enumerate(ray.get([worker.cpus.remote() for worker in workers])):
    print(f"rank {rank}: CPUs {cpus}")
