"""A training script for lightning that knows nothing of topomap, and prints its counts of CPUs."""

import os

import lightning
import torch


def report(who):
    print(f"<{who} {len(os.sched_getaffinity(0))}>", flush=True)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, _):
        report("worker")
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    trainer = lightning.Trainer(devices=1, strategy="ddp_spawn", max_steps=1, barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 4)))
    report("parent")
