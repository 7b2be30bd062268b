"""Each finding, on a built machine that triggers it."""

import json
import shutil

import pytest

import topomap
from tests.helpers import NODE, PCI, SERVER, TOPOMAP, load_once, public, public_file, shell
from topomap.health.doctor import report
from topomap.model.drivers import HostSetup
from topomap.testing import build

GPU, PORT, SWITCH, ROOT_PORT = (
    f"{PCI}/0000:{a}" for a in ("13:00.0", "12:00.0", "11:00.0", "10:01.0")
)


def small(**options):
    return build(cores_per_node=4, gpus=2, opencl=False, **options)


def found(machine):
    return [(finding.code, finding.severity) for finding in report(machine)[0]]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param({}, None, id="healthy"),
        pytest.param(
            {f"{GPU}/current_link_speed": "2.5 GT/s PCIe"}, None, id="an idle GPU's slow link"
        ),
        pytest.param(
            {f"{GPU}/current_link_width": "8", f"{GPU}/power/runtime_status": "suspended"},
            None,
            id="a sleeping GPU's narrow link",
        ),
        pytest.param(
            {f"{GPU}/current_link_width": "8"}, ("link-narrow", "error"), id="a narrow link"
        ),
        pytest.param(
            {f"{SWITCH}/current_link_width": "4"},
            ("link-narrow", "error"),
            id="a narrow link above the switch",
        ),
        pytest.param(
            {f"{ROOT_PORT}/max_link_speed": "8.0 GT/s PCIe"},
            ("link-bottleneck", "warning"),
            id="a slow root port",
        ),
        pytest.param(
            {f"{GPU}/current_link_width": "8", f"{PORT}/max_link_width": "8"},
            ("slot-limited", "info"),
            id="a narrow slot",
        ),
        pytest.param(
            {f"{GPU}/local_cpus": "f0f0"},
            ("firmware-conflict", "warning"),
            id="firmware that disagrees with itself",
        ),
        pytest.param(
            {f"{NODE}/node0/meminfo": "Node 0 MemTotal: 0 kB"},
            ("node-without-memory", "warning"),
            id="no memory",
        ),
        pytest.param(
            {f"{GPU}/msi_irqs/9": "msi", "proc/irq/9/smp_affinity_list": "0-15"},
            None,
            id="interrupts anywhere",
        ),
        pytest.param(
            {f"{GPU}/msi_irqs/9": "msi", "proc/irq/9/smp_affinity_list": "5"},
            ("interrupts-far", "warning"),
            id="interrupts far away",
        ),
        pytest.param(
            {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "2 1"},
            ("cpu-quota", "info"),
            id="a quota",
        ),
    ],
)
def test_findings_from_files(files, expected):
    built = small()
    for path, text in files.items():
        built.set(path, text)
    assert found(built.load()) == ([expected] if expected else [])


def test_other_findings():
    assert found(small(hide_locality=True).load()) == [("locality-hidden", "warning")]
    assert found(small().load(allowed_cpus="0-3")) == [("cpuset-far", "warning")]
    assert found(small().load(allowed_cpus="0-3", env={"CUDA_VISIBLE_DEVICES": "0"})) == []
    assert found(small().load(env={"CUDA_VISIBLE_DEVICES": "0,7"})) == [("visibility", "error")]
    assert found(small().load(env={"CUDA_VISIBLE_DEVICES": ""})) == [("visibility", "warning")]
    assert found(build().load(env={"CUDA_VISIBLE_DEVICES": "0"})) == [("visibility", "warning")]
    driverless = small().remove(f"{GPU}/driver")
    assert found(driverless.load()) == [("no-driver", "error")]
    assert found(driverless.remove(f"{GPU}/driver_override").load()) == []  # a partial copy


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        (HostSetup(("libnvidia-opencl.so.1",)), ("opencl-unregistered", "warning")),
        (HostSetup(("libamdocl64.so",)), ("opencl-unregistered", "info")),
        (HostSetup((), ("libpocl.so",) * 2), ("opencl-duplicate", "warning")),
        (
            HostSetup(memory_policy_error="Operation not permitted"),
            ("memory-policy-refused", "warning"),
        ),
    ],
)
def test_findings_from_the_setup(setup, expected):
    source = small().load().source._replace(setup=setup)
    assert found(topomap.Machine(source)) == [expected]


def test_real_registration_faults(drivers, tmp_path):
    def codes(**env):
        result = shell(TOPOMAP, "doctor", "--json", env=env, check=False)
        return result.returncode, [f["code"] for f in json.loads(result.stdout)["findings"]]

    for name in ("libnvidia-opencl.so.1", "libother.so"):
        library = shutil.copy(drivers / "libtesticd.so", tmp_path / name)
        (tmp_path / f"{name}.icd").write_text(f"{library}\n")
    assert "opencl-unregistered" in codes(LD_LIBRARY_PATH=str(tmp_path))[1]
    status, names = codes(
        LD_LIBRARY_PATH=str(tmp_path), OCL_ICD_VENDORS=str(tmp_path), TEST_ICD="x"
    )
    assert status == 1 and "opencl-duplicate" in names and "opencl-unregistered" not in names
    assert "opencl-broken" in codes(OCL_ICD_VENDORS=str(tmp_path), TEST_ICD="crash")[1]


def test_the_fix_for_offline_cpus_names_every_node(cli):
    result = cli("doctor", "--from", public_file("sites/nvml-4gpu.xml"), status=1)
    assert "bring the CPUs of numa:1-2,6-7 online" in result.out


def test_a_healthy_machine_gets_one_line(cli):
    result = cli("doctor", "--from", SERVER)
    assert (result.out.count("\n"), result.err) == (1, "")
    assert "fix:" in cli("doctor", "--from", SERVER, "--allowed-cpus", "0", status=1).out


@pytest.mark.parametrize("path", public("sysfs*/*", "hwloc-xml/*"))
def test_public_machines(path):
    real = {"g5.48xl-topo.xml": "locality-hidden", "nvidiagpunumanodes.tar.bz2": "cpuset-far"}
    expected = "firmware-conflict" if "broken" in path.parent.name else real.get(path.name)
    codes = [code for code, _ in found(load_once(path))]
    dead_ports = ["rdma-port-down"] * 2 * path.name.startswith("turin")  # as their files say
    assert codes == ([expected] if expected else dead_ports)
