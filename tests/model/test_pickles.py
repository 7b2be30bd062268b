"""Machines and plans, as `torch.save`, Ray and `copy` carry them."""

import copy
import gzip
import os
import pickle
import shutil
import sys

import pytest

import topomap
from tests.helpers import SERVER, hwloc_xml, shell
from topomap.discovery.pickling import pack
from topomap.testing import build

SECRET = "hf_0123456789secret"


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def test_a_live_machine_holds_no_variable_of_the_environment(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    machine = topomap.load(opencl=False)
    data = pickle.dumps(machine) + gzip.decompress(pack(machine).content)
    assert SECRET.encode() not in data and os.getcwd().encode() not in data


def test_a_live_machine_is_live_here_and_keeps_its_arguments():
    cpu = topomap.load().allowed_cpus.first
    machine = topomap.load(allowed_cpus=[cpu], env={"CUDA_VISIBLE_DEVICES": "3"})
    again = round_trip(machine)
    assert again.is_live and again.allowed_cpus == {cpu} and again.devices == machine.devices
    assert again.env["CUDA_VISIBLE_DEVICES"] == "3"


def test_under_other_visible_gpus_its_numbers_keep_their_meaning(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    data = pickle.dumps(topomap.load(opencl=False))
    monkeypatch.delenv("HIP_VISIBLE_DEVICES")
    again = pickle.loads(data)
    assert not again.is_live and again.env["HIP_VISIBLE_DEVICES"] == "1"


def test_on_another_host_it_is_a_recording(tmp_path):
    (saved := tmp_path / "pickle").write_bytes(pickle.dumps(topomap.load(opencl=False)))
    (boot := tmp_path / "boot_id").write_text("another\n")
    code = f"""import pickle, topomap
machine = pickle.load(open({str(saved)!r}, "rb"))
print(machine.is_live, machine.cpus, flush=True)
topomap.pin(machine=machine)"""
    script = f'mount --bind {boot} /proc/sys/kernel/random/boot_id; exec "$@"'
    elsewhere = ("unshare", "-rm", "sh", "-ec", script, "sh")
    result = shell(*elsewhere, sys.executable, "-c", code, check=False)
    assert result.stdout == f"False {topomap.load().cpus}\n"
    assert "cannot bind to a machine that is not this one" in result.stderr


@pytest.mark.parametrize("form", ["folder", "archive", "xml"])
def test_it_needs_no_file_and_keeps_its_devices(form, tmp_path):
    built = build(cores_per_node=2, gpus=2)
    path = built.write(tmp_path / ("m" if form == "folder" else "m.tar.gz"))
    if form == "xml":
        (path := tmp_path / "m.xml").write_text(hwloc_xml(built.load()))
    env = {"CUDA_VISIBLE_DEVICES": "1", "TOPOMAP_OPTIONS": "--no-smt", "HF_TOKEN": SECRET}
    data, used = pickle.dumps(topomap.load(path, env=env)), topomap.load(path, env=env)
    plan, gpus = topomap.plan(used), used.gpus
    shutil.rmtree(tmp_path)
    again = pickle.loads(data)
    assert topomap.plan(again) == plan and again.gpus == gpus and SECRET.encode() not in data


def test_a_machine_whose_folder_is_gone_is_not_pickled_empty(tmp_path):
    machine = topomap.load(build(cores_per_node=2).write(tmp_path / "m"))
    shutil.rmtree(tmp_path)
    with pytest.raises(topomap.FormatError, match="folder is gone"):
        pickle.dumps(machine)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, round_trip])
def test_a_copy_of_a_plan_has_its_warnings_and_variables(duplicate):
    plan = topomap.plan(topomap.load(SERVER, env={"CUDA_VISIBLE_DEVICES": "0,x"}), omp=True)
    again = duplicate(plan)
    assert plan.warnings and (again, again.warnings, again.env) == (plan, plan.warnings, plan.env)
    assert hasattr(again, "machine") == (duplicate is not round_trip)


@pytest.mark.parametrize("cpus", [b"0-3", bytearray(b"1"), [1.9], [1.0], ["1"], [None]])
def test_what_only_looks_like_cpus_is_refused(cpus):
    with pytest.raises(topomap.ParseError, match=r"bytes|whole number"):
        topomap.CpuSet(cpus)
