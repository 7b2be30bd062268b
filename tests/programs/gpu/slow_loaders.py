"""Trains from four slow loaders for ever, and prints a line after the first step."""

import torch


class Slow(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.tensor(sum(range(200_000)))


torch.cuda.set_device(0)
for step, batch in enumerate(torch.utils.data.DataLoader(Slow(), num_workers=4)):
    batch.cuda().sum().item()
    if step == 0:
        print(flush=True)
