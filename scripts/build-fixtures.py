#!/usr/bin/env python3
"""Writes the built machines in fixtures/sysfs, and `--from example`. None is real."""

from pathlib import Path

from topomap.testing import build

MACHINES = {
    "built-nvidia-8gpu": build(cores_per_node=64, l3_per_node=8, gpus=8, nics_per_switch=2),
    "built-amd-4domain": build(
        packages=4, cores_per_node=24, l3_per_node=3, gpus=4, vendor="amd", domain_per_gpu=True
    ),
    "built-vm-hidden-locality": build(
        cores_per_node=24, gpus=8, nics_per_switch=0, domain_per_gpu=True, hide_locality=True
    ),
}

if __name__ == "__main__":
    root = Path(__file__).parents[1]
    print(MACHINES["built-nvidia-8gpu"].write(root / "topomap" / "example.tar.gz"))
    for name, machine in MACHINES.items():
        print(machine.write(root / "fixtures" / "sysfs" / f"{name}.tar.gz"))
