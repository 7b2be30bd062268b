"""torchrun --nproc-per-node 2 examples/torch_dataloader.py"""

import os
import sys

import topomap

placement = topomap.pin()  # before torch loads OpenMP

import torch  # noqa: E402

torch.set_num_threads(placement.threads)
device = f"cuda:{placement.device_indices[0]}" if torch.cuda.is_available() else "cpu"


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        # A loader's processes inherit the worker's CPUs.
        assert topomap.CpuSet(os.sched_getaffinity(0)) == placement.cpus
        return index * index


loader = torch.utils.data.DataLoader(Squares(), batch_size=8, num_workers=1)
total = sum(batch.to(device).sum().item() for batch in loader)
sys.stdout.write(f"rank {placement.rank} on {device}: sum {total}, CPUs {placement.cpus}\n")
