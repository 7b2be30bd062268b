"""A training script for accelerate that knows nothing of topomap, and prints its counts of CPUs."""

import os

import accelerate
import psutil
import torch


def report(who):
    print(f"<{who} {len(os.sched_getaffinity(0))}>", flush=True)


torch.ones(9, device=accelerate.Accelerator().device).sum().item()
report("worker")
print(f"<parent {len(psutil.Process().parent().cpu_affinity())}>")
