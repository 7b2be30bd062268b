#!/usr/bin/env python3
"""Measures topomap beside hwloc, and prints each figure against its target.

usage: .venv/bin/python scripts/benchmark.py [ROUNDS [PART...]]

The parts are gpu, files, partitions, machines and fleet.

The machines are built ones, as folders, with 8 GPUs and 200 PCI devices. The contestants of a
row take turns, and each figure is the median of its rounds. hwloc-calc comes from PATH.
"""

import compileall
import contextlib
import io
import itertools
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import topomap
from topomap.cli.main import main
from topomap.placement.subsets import Subsets
from topomap.testing import build

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 15
TOPOMAP = str(Path(sys.executable).with_name("topomap"))
PYTHON = [sys.executable, "-c"]
SHOWN = ("tree", "json", "svg", "graphml", "hwloc-xml", "nccl-xml", "gres")
COMMANDS = [
    *("devices", "cpus gpu:0", "matrix", "doctor", "info", "run --dry-run", "record {tmp}/r.tgz"),
    *(f"show --format {form}" for form in SHOWN),
    *(f"plan --format {form}" for form in ("table", "svg", "rankfile")),
]

# A child's peak memory starts at its parent's, so a small process does the starting.
LAUNCHER = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
start = time.perf_counter()
pid = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(pid, 0)
print([(time.perf_counter() - start) * 1000, usage.ru_maxrss / 1024, status])
"""


def once(contestant):
    """Milliseconds and, for a command, its peak MB."""
    if callable(contestant):
        start = time.perf_counter()
        contestant()
        return (time.perf_counter() - start) * 1000, 0
    output = subprocess.check_output([sys.executable, "-Sc", LAUNCHER, *map(str, contestant)])
    *figures, status = json.loads(output)
    if status:
        sys.exit(f"failed: {contestant}")
    return figures


def race(*contestants, rounds=ROUNDS):
    results = [[once(each) for each in contestants] for _ in range(rounds + 1)][1:]
    return [
        [statistics.median(figures) for figures in zip(*runs, strict=True)]
        for runs in zip(*results, strict=True)
    ]


def row(what, ours, theirs, most=None, unit="ms"):
    verdict = f"  <= {most:<5}{'met' if ours <= most * theirs else 'MISSED'}" if most else ""
    print(f"{what:<52}{ours:8.1f} /{theirs:7.1f} {unit} ={ours / theirs:6.2f}{verdict}", flush=True)


def machine(folder, packages, cores_per_node):
    shape = {"packages": packages, "cores_per_node": cores_per_node, "gpus": 8, "opencl": False}
    shape["l3_per_node"] = cores_per_node // 8
    spare = 200 - len(build(**shape).load().pci)
    return build(**shape, other_devices=spare).remove("topomap.json").write(folder)


def on_built_machines(tmp):
    small, large = machine(f"{tmp}/small", 2, 64), machine(f"{tmp}/large", 8, 160)

    def hwloc(tree):
        return ["hwloc-calc", "-i", tree, f"pci={topomap.load(tree).gpus[0].pci}"]

    ours, theirs = race(lambda: topomap.plan(topomap.load(small)), hwloc(small))
    row("load() and plan(), 256 CPUs / hwloc-calc", ours[0], theirs[0])
    ours, theirs = race([TOPOMAP, "cpus", "gpu:0", "--from", large], hwloc(large))
    row("cpus gpu:0, 2,560 CPUs / hwloc-calc", ours[0], theirs[0])
    ours, theirs = race([TOPOMAP, "run", "--", "true"], [*PYTHON, "pass"], rounds=3 * ROUNDS)
    row("run -- true / python -c pass", ours[0], theirs[0])
    row("run -- true / 25 MB", ours[1], 25, 1, "MB")
    crowded = build(gpus=40, gpus_per_switch=1, nics_per_switch=25, opencl=False).write(
        f"{tmp}/nics"
    )

    def planned(workers, nic):
        return lambda: topomap.plan(topomap.load(crowded), workers, nic=nic)

    many, few, bare = race(planned(4096, True), planned(8, True), planned(4096, False), rounds=3)
    row("4,096 workers, 1,000 NICs / 8 and the plan alone", many[0], few[0] + bare[0], 1.25)
    with_hook = ["env", f"PYTHONPATH={Path(topomap.__file__).parent / 'binding' / 'hook'}"]
    ours, theirs = race([*with_hook, *PYTHON, "pass"], ["env", *PYTHON, "pass"], rounds=5 * ROUNDS)
    row("what --follow adds to python -c pass / 5 ms", ours[0] - theirs[0], 5, 1)
    rng = random.Random(0)
    links = {pair: rng.randint(1, 2) for pair in itertools.combinations(range(16), 2)}
    weights = [[links.get((min(a, b), max(a, b)), 0) for b in range(16)] for a in range(16)]
    (ours,) = race(lambda: Subsets(weights, [1] * 16).best(range(16), 8))
    row("--pick: 8 of 16 GPUs with irregular links / 100 ms", ours[0], 100, 1)
    for command in COMMANDS:
        words = [TOPOMAP, *command.format(tmp=tmp).split(), "--from"]
        big, little = race([*words, large], [*words, small], rounds=3)
        name = command.partition(" {")[0]
        row(f"{name}, 2,560 / 256 CPUs", big[0], little[0], 12)
        row("", big[1], little[1], 12, "MB")


def on_partitions(tmp):
    shape = {"packages": 8, "cores_per_node": 160, "l3_per_node": 20, "threads_per_core": 1}
    few, many = (
        build(gpus=n, vendor="amd", partitions=8, **shape).write(f"{tmp}/split{n}") for n in (8, 80)
    )

    def follow(tree):
        with contextlib.redirect_stdout(io.StringIO()):
            if main(["run", "--follow", "--dry-run", "--from", str(tree)]):
                sys.exit("run --follow failed")

    for name, work in (
        ("discovery", lambda tree: [device.aliases for device in topomap.load(tree).devices]),
        ("plan --slice", lambda tree: topomap.plan(topomap.load(tree), slice=True)),
        ("run --follow --dry-run", follow),
    ):
        big, little = race(partial(work, many), partial(work, few), rounds=5)
        row(f"{name}, 640 / 64 partitions", big[0], little[0], 15)
    few, many = (
        build(gpus=n, vendor="amd", partitions=8, domain_per_gpu=True, **shape) for n in (8, 80)
    )
    big, little = race(lambda: many.load().gpus, lambda: few.load().gpus)
    row("Machine.gpus, the same with a PCI domain a GPU", big[0], little[0], 12)


def file_calls(tmp):
    """System calls that look up a path outside /sys, /proc and /dev."""

    def count(*command):
        strace = ["strace", "-f", "-e", "trace=%file", "-o", f"{tmp}/calls"]
        subprocess.run([*strace, *command], check=True)
        paths = re.findall(r'^[^"\n]*"([^"]*)"', Path(tmp, "calls").read_text(), re.MULTILINE)
        return sum(bool(path) and not re.match("/(sys|proc|dev)", path) for path in paths)

    one_file, true = f"{tmp}/one-file", shutil.which("true")
    subprocess.run(
        [sys.executable, Path(__file__).with_name("build-zipapp.py"), one_file], check=True
    )
    usual = count(TOPOMAP, "run", "--", true)
    row("file calls of run -- true / python -c pass", usual, count(*PYTHON, "pass"), unit="  ")
    row(
        "those of the one-file build / the usual install",
        count(one_file, "run", "--", true),
        usual,
        unit="  ",
    )
    ours, theirs = race(
        [one_file, "run", "--", true], [TOPOMAP, "run", "--", true], rounds=3 * ROUNDS
    )
    row("and its time", ours[0], theirs[0])


def on_a_fleet(tmp):
    first = machine(f"{tmp}/node.tar.gz", 2, 64)
    files = [shutil.copy(first, f"{tmp}/node{number}.tar.gz") for number in range(500)]
    many, few = race([TOPOMAP, "diff", *files], [TOPOMAP, "diff", *files[:50]], rounds=1)
    row("diff, 500 / 50 recordings of 256 CPUs", many[0], few[0], 11)
    row("", many[1], few[1], 1.25, "MB")
    firmware = "sys/class/infiniband/mlx5_0/fw_ver"
    odd = [
        build(gpus=8, opencl=False).set(firmware, str(n)).write(f"{tmp}/odd{n}.tar.gz")
        for n in range(200)
    ]
    many, few = race(partial(topomap.diff, odd), partial(topomap.diff, odd[:50]), rounds=1)
    row("diff, 200 / 50 machines that all differ", many[0], few[0], 4.4)


def on_a_gpu(tmp):
    listing = "import pyopencl as cl; print([p.get_devices() for p in cl.get_platforms()])"
    nvml = "from pynvml import *; nvmlInit()\n"
    nvml += "nvmlDeviceGetCpuAffinity(nvmlDeviceGetHandleByIndex(0), 8)"
    ours, theirs = race([TOPOMAP, "devices"], [*PYTHON, listing])
    row("devices / a pyopencl listing", ours[0], theirs[0], 0.8)
    if subprocess.check_output(["hwloc-calc", "os=opencl0d0"]).strip() in (b"", b"0x0"):
        sys.exit("this hwloc-calc sees no OpenCL device, so its time would mean nothing")
    ours, theirs = race(
        [TOPOMAP, "run", "--near", "gpu:0", "--", "true"],
        ["hwloc-bind", "os=opencl0d0", "--", "true"],
    )
    row("run --near gpu:0 -- true / hwloc-bind os=opencl0d0", ours[0], theirs[0], 0.4)
    ours, hwloc, pynvml = race(
        [TOPOMAP, "devices", "--no-opencl"], ["hwloc-calc", "os=opencl0d0"], [*PYTHON, nvml]
    )
    row("devices --no-opencl / hwloc-calc os=opencl0d0", ours[0], hwloc[0], 1)
    row("devices --no-opencl / a pynvml query", ours[0], pynvml[0], 1)


if __name__ == "__main__":
    compileall.compile_dir(Path(topomap.__file__).parent, quiet=1)  # as an install leaves it
    print(subprocess.check_output(["hwloc-calc", "--version"], text=True).strip(), sys.version)
    parts = {"gpu": on_a_gpu} if shutil.which("nvidia-smi") else {}
    parts |= {"files": file_calls, "partitions": on_partitions}
    parts |= {"machines": on_built_machines, "fleet": on_a_fleet}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[2:] or parts:
            parts[name](scratch)
