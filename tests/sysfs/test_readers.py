"""The readers, on built machines with one quirk each."""

import pytest

import topomap
from tests.helpers import CPU, NODE, PCI, codes
from topomap.sysfs.cpus import read_online
from topomap.sysfs.tree import Folder
from topomap.testing import build

GPU = f"{PCI}/0000:23:00.0"  # gpu:1 of `small`


def small(**options):
    return build(cores_per_node=4, gpus=2, opencl=False, **options)


@pytest.mark.parametrize("missing", [1, 2, 3])
def test_locality_falls_back(missing):
    built = small()
    for name in ("local_cpus", "local_cpulist", "numa_node")[:missing]:
        built.remove(f"{GPU}/{name}")
    gpu = built.load().device("gpu:1")
    assert (str(gpu.cpus), gpu.numa_nodes, gpu.locality) == ("4-7,12-15", (1,), "firmware")


def test_every_cpu_means_unknown_unless_there_is_one_node():
    machine = small(hide_locality=True).load()
    gpu = machine.gpus[0]
    assert (gpu.cpus, gpu.numa_nodes, gpu.locality) == (machine.cpus, (), "unknown")
    assert codes(machine) == ["locality-unknown"]
    assert small(hide_locality=True, packages=1).load().gpus[0].locality == "single-node"


def test_a_mask_that_contradicts_the_node_is_not_trusted():
    machine = small().set(f"{GPU}/numa_node", "0").load()
    assert machine.gpus[1].locality == "unknown"
    assert "firmware-conflict" in codes(machine)


def test_a_garbled_attribute_costs_a_warning():
    machine = small().set(f"{GPU}/local_cpus", "\x1b[2J").load()
    assert str(machine.gpus[1].cpus) == "4-7,12-15"
    (warning,) = machine.warnings
    assert "local_cpus" in warning.message and warning.message.isprintable()


def test_nvme_behind_vmd_has_its_parents_locality(tmp_path):
    root = small().write(tmp_path / "m")
    vmd = (root / PCI / "0000:24:00.0").resolve()
    nvme = vmd / "pci10001:80" / "10001:80:05.0"
    (nvme / "nvme" / "nvme0").mkdir(parents=True)
    for name, text in {"class": "0x010802", "numa_node": "-1", "local_cpus": "ffff"}.items():
        (nvme / name).write_text(text)
    (root / "sys/class/nvme").mkdir()
    (root / PCI / nvme.name).symlink_to(f"/{nvme.relative_to(root)}")
    (root / "sys/class/nvme/nvme0").symlink_to(f"/{nvme.relative_to(root)}/nvme/nvme0")
    machine = topomap.load(root)
    assert str(machine.device("nvme0").cpus) == "4-7,12-15"
    assert (str(machine.pci[-1].parent), machine.pci[-1].root) == (vmd.name, "pci0000:20")


def test_a_device_on_a_node_without_cpus_is_near_the_closest():
    built = small().set(f"{NODE}/node2/cpulist", "").set(f"{NODE}/node2/distance", "80 40 10")
    built.set(f"{NODE}/node0/distance", "10 32 80").set(f"{NODE}/node1/distance", "32 10 40")
    built.set(f"{GPU}/numa_node", "2").set(f"{GPU}/local_cpus", "0").set(f"{GPU}/local_cpulist", "")
    assert str(built.load().gpus[1].cpus) == "4-7,12-15"


def test_an_online_list_that_lxcfs_renumbered_is_not_believed():
    files = small().set(f"{CPU}/online", "0-1").load().source.files
    assert str(read_online(files, running_on=topomap.CpuSet("4-5"))) == "0-15"


def test_offline_and_isolated_cpus():
    built = small().set(f"{CPU}/online", "0-14").set(f"{CPU}/isolated", "2-3")
    machine = built.load()
    sets = machine.offline_cpus, machine.isolated_cpus, machine.cores[-1], machine.gpus[1].cpus
    assert list(map(str, sets)) == ["15", "2-3", "7", "4-7,12-14"]
    machine = built.set(f"{CPU}/isolated", "   (null)").load()
    assert not machine.isolated_cpus and not machine.warnings


@pytest.mark.parametrize(
    ("code", "vendor", "device", "name"),
    [
        pytest.param("0x030000", "0x1a03", "0x2000", None, id="ASPEED's BMC"),
        pytest.param("0x030000", "0x1002", "0x515e", None, id="ATI ES1000"),
        pytest.param("0x030000", "0x1002", "0x4752", None, id="ATI Rage XL"),
        pytest.param("0x030000", "0x1002", "0x744c", "gpu:1", id="a Radeon"),
        pytest.param("0x030000", "0x8086", "0x46a6", "gpu:1", id="Intel's integrated GPU"),
        pytest.param("0x038000", "0x1234", "0x1111", "gpu:1", id="an unknown display controller"),
        pytest.param("0x120000", "0x1002", "0x74a1", "gpu:1", id="AMD Instinct"),
        pytest.param("0x120000", "0x1da3", "0x1020", "accel:0", id="Gaudi"),
    ],
)
def test_what_is_a_gpu(code, vendor, device, name):
    built = small().remove("proc/driver")
    built.set(f"{GPU}/class", code).set(f"{GPU}/vendor", vendor).set(f"{GPU}/device", device)
    assert [d.name for d in built.load().devices[1:]] == ([name] if name else [])


def test_links_are_read_only_when_asked_and_never_while_asleep(tmp_path, monkeypatch, cli):
    root = small().set(f"{GPU}/power/runtime_status", "suspended").write(tmp_path / "m")
    read, paths = Folder.read, []
    monkeypatch.setattr(Folder, "read", lambda self, path: paths.append(path) or read(self, path))
    for command in ("devices", "plan"):
        cli(command, "--from", root)
    assert paths and not [path for path in paths if "_link_" in path]
    machine = topomap.load(root)
    assert machine.link("gpu:0")[:4] == (32, 16, 32, 16)
    assert machine.link("gpu:1")[:4] == (None, None, 32, None)
    for command in (["show"], ["doctor"], ["record", tmp_path / "r.tar.gz"]):
        cli(*command, "--from", root)
    asleep = {path.rpartition("/")[2] for path in paths if "23:00.0/" in path and "_link_" in path}
    assert asleep == {"max_link_speed"}


def test_cgroup_v2_inherits_cpus_and_takes_the_smallest_quota():
    built = small().remove("topomap.json").set("proc/self/cgroup", "0::/job/task")
    built.set("proc/mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0")
    built.set("sys/fs/cgroup/job/cpuset.cpus.effective", "2-5")
    built.set("sys/fs/cgroup/job/cpuset.mems.effective", "1")
    built.set("sys/fs/cgroup/job/cpu.max", "250000 100000")
    machine = built.set("sys/fs/cgroup/job/task/cpu.max", "max 100000").load()
    assert (str(machine.allowed_cpus), machine.allowed_nodes, machine.cpu_quota) == (
        "2-5",
        (1,),
        2.5,
    )


def test_cgroup_v1_in_a_container_on_a_hybrid_host():
    built = small().remove("topomap.json")
    built.set("proc/self/cgroup", "3:cpuset:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/")
    mounts = [f"cgroup /sys/fs/cgroup/{c} cgroup rw,{c} 0 0" for c in ("cpuset", "cpu,cpuacct")]
    built.set("proc/mounts", "\n".join(["cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0", *mounts]))
    built.set("sys/fs/cgroup/cpuset/cpuset.effective_cpus", "1-2")
    built.set("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000")
    machine = built.set("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000").load()
    assert (str(machine.allowed_cpus), machine.cpu_quota) == ("1-2", 0.5)
