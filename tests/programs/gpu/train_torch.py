"""A training script for torch that knows nothing of topomap, and prints its counts of CPUs."""

import os

import torch


def report(who):
    print(f"<{who} {len(os.sched_getaffinity(0))}>", flush=True)


def train(rank):
    torch.cuda.set_device(rank)
    torch.ones(9, device="cuda").sum().item()
    report("worker")


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=1)
    report("parent")
