"""python examples/dask_cluster.py"""

import os

from distributed import Client, LocalCluster, WorkerPlugin

import topomap

WORKERS = 2


class Pin(WorkerPlugin):
    def setup(self, worker):
        topomap.pin(rank=worker.name, size=WORKERS)  # a LocalCluster names its workers 0, 1, ...


def report(dask_worker):
    return f"rank {dask_worker.name}: CPUs {topomap.CpuSet(os.sched_getaffinity(0))}"


if __name__ == "__main__":
    cluster = LocalCluster(n_workers=WORKERS, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        client.register_plugin(Pin())
        print(*sorted(client.run(report).values()), sep="\n")
