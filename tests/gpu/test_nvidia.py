"""On a real NVIDIA GPU, against nvidia-smi, CUDA and PyTorch. Skipped everywhere else."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import topomap
from tests.helpers import ROOT, TOPOMAP, program, python, shell
from topomap.discovery.load import with_opencl
from topomap.probe.live import ask_child

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def nvidia_opencl(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendors")
    (folder / "nvidia.icd").write_text("libnvidia-opencl.so.1\n")
    monkeypatch.setenv("OCL_ICD_VENDORS", str(folder))


def command(*words, **options):
    return json.loads(shell(TOPOMAP, *words, "--json", **options).stdout)


def smi(field):
    return shell(
        "nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader", "-i", 0
    ).stdout.strip()


@pytest.mark.parametrize("query", ["khr", "nv", "uuid"])
def test_each_query_alone_gives_what_nvidia_smi_does(query):
    platforms = ask_child("opencl", os.environ, 60).data
    for device in (device for platform in platforms for device in platform["devices"]):
        device["bus"] = {name: value for name, value in device["bus"].items() if name == query}
        device["uuid"] = device["uuid"] if query == "uuid" else None
    gpu = with_opencl(topomap.load(), platforms).device("opencl0d0")
    assert (gpu.pci, gpu.uuid) == (topomap.PciAddress(smi("pci.bus_id")), smi("uuid"))
    assert (gpu.opencl[0].resolved_by, gpu.runtime_name) == (query, "cuda:0")
    row = re.search(r"^GPU0\t.*", shell("nvidia-smi", "topo", "-m").stdout, re.MULTILINE)[0]
    assert str(gpu.cpus) in row.split()


def test_its_recording_replays(tmp_path):
    command("record", tmp_path / "r.tar.gz")
    live, replay = command("devices"), command("devices", "--from", tmp_path / "r.tar.gz")
    assert live["devices"][0].pop("uuid") != replay["devices"][0].pop("uuid")
    assert live["devices"][0] == replay["devices"][0] | {"model": live["devices"][0]["model"]}


def test_cuda_reads_its_variables_as_we_do():
    uuid = smi("uuid")
    values = ["", "0", " 0", "0x", "+0", "0,", ",0", "0,0", "0,99,0", "99,0", '"0"', "all", "GPU-"]
    values += [uuid, uuid[:6], uuid.upper(), uuid.lower(), f" {uuid}", f"{uuid}x", f"{uuid},0"]
    values += [f"{uuid},{uuid}", f"0,{uuid}", f"MIG-{uuid[4:]}", "GPU-" + uuid[4:].replace("-", "")]
    settings = [{"CUDA_VISIBLE_DEVICES": value} for value in values]
    settings += [{"CUDA_DEVICE_ORDER": order} for order in ("", "PCI_BUS_ID", "pci_bus_id")]
    for env in settings:
        theirs = [
            topomap.PciAddress(d["pci"]) for d in ask_child("cuda", os.environ | env, 60).data or ()
        ]
        assert [gpu.pci for gpu in topomap.load(env=env).gpus if gpu.visible] == theirs, env


def test_nvml_answers():
    answer = ask_child("nvml", os.environ, 60)
    assert topomap.PciAddress(answer.data[0]["pci"]) == topomap.PciAddress(smi("pci.bus_id"))


def test_a_pinned_worker_and_a_pool_run_kernels():
    examples = ROOT / "examples"
    pinned = shell(
        TOPOMAP, "run", "--per-gpu", "--isolate", sys.executable, examples / "mpi_opencl.py"
    )
    pool = shell(sys.executable, examples / "worker_pool.py")
    assert all("rank 0 on gpu:0: sum 85344" in result.stdout for result in (pinned, pool))


def test_each_way_to_the_workers_device_where_the_platform_is_listed_twice():
    env = {"OCL_ICD_FILENAMES": "libnvidia-opencl.so.1"}
    code = """import json, pyopencl, topomap
unedited = pyopencl.create_some_context(False).devices[0]
topomap.pin()
own = pyopencl.Context([topomap.cl_device()]).devices[0]
print(json.dumps([topomap.locate(each).name for each in (unedited, own)]))"""
    run = (TOPOMAP, "run", "--strict", "--devices", "opencl:all", "--", sys.executable, "-c", code)
    assert json.loads(shell(*run, env=env).stdout) == ["gpu:0", "gpu:0"]
    workers = command("plan", "--devices", "opencl:all", env=env)["workers"]
    assert len(workers) == len(topomap.load(opencl=False).gpus)


def test_pin_loads_no_driver():
    script = "import topomap; applied = topomap.pin().applied\n"
    assert python(script + "print(int(applied and 'nvidia' not in open('/proc/self/maps').read()))")


FILLS = program("gpu/fills")


def test_fills():
    assert python(FILLS) == [True] * 5


def test_ps_finds_pytorch_and_opencl():
    scripts = (
        "import torch; x = torch.ones(9, device='cuda')",
        "import topomap; space = topomap.Workspace('cuda:0')",
    )
    jobs = [
        subprocess.Popen(
            [sys.executable, "-uc", f"{script}; print(); input()"], stdin=-1, stdout=-1
        )
        for script in scripts
    ]
    try:
        assert all(job.stdout.readline() for job in jobs)
        found = {process["pid"]: process["devices"] for process in command("ps")["processes"]}
        assert [found.get(job.pid) for job in jobs] == [["gpu:0"]] * 2
        users = ask_child("nvml-processes", os.environ, 60).data[0]["pids"]
        assert {job.pid for job in jobs} <= set(users)
    finally:
        for job in jobs:
            job.kill()


def test_doctor_finds_an_unregistered_driver(tmp_path):
    env = {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    findings = command("doctor", env=env, check=False)["findings"]
    assert ("opencl-unregistered", "warning") in [(f["code"], f["severity"]) for f in findings]


ALL_REDUCE = """
import json, os, torch, torch.distributed as dist
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(x := torch.ones(9, device="cuda"))
total = x.sum().item()
dist.destroy_process_group()
open(os.environ["RESULT"], "w").write(str(total))
"""


def test_nccl_starts_under_nic_with_our_topology(tmp_path):
    (file := tmp_path / "topo.xml").write_text(
        shell(TOPOMAP, "show", "--format", "nccl-xml").stdout
    )
    env = {"NCCL_TOPO_FILE": str(file), "NCCL_DEBUG": "INFO", "RESULT": str(tmp_path / "sum")}
    log = shell(TOPOMAP, "run", "--nic", sys.executable, "-c", ALL_REDUCE, env=env).stdout
    assert (tmp_path / "sum").read_text() == "9.0" and "Init COMPLETE" in log


def test_recordings_are_alike_idle_and_busy(tmp_path):
    shell(TOPOMAP, "record", tmp_path / "idle")
    code = "import torch; x = torch.ones(8192, 8192).cuda(); print(flush=True)\nwhile True: x @ x"
    with subprocess.Popen([sys.executable, "-c", code], stdout=-1) as job:
        job.stdout.readline()
        shell("taskset", "-c", "0-1", TOPOMAP, "record", tmp_path / "busy", check=False)
        job.kill()
    assert shell(TOPOMAP, "diff", tmp_path).stdout == "All 2 machines are alike.\n"
    print(shell(TOPOMAP, "doctor", "--expect", tmp_path / "busy", check=False).stdout)
