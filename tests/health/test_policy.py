"""`doctor` as a site's health check: against a good machine, with a policy, in one line."""

import json
import random
import re

import pytest

import topomap
from tests.health.fleet import FAULTS, GPU, NIC, PORT, server, with_acs, with_nvlinks, without
from tests.helpers import NODE, PCI, ROOT, load_once, public, public_file, sampled
from topomap.health import grouping
from topomap.health.compare import compare
from topomap.health.findings import CODES
from topomap.health.pairing import merged
from topomap.health.policy import against
from topomap.health.profile import profile
from topomap.sysfs.tree import MemoryTree

PROCFS, KFD = "proc/driver/nvidia/gpus", "sys/class/kfd/kfd/topology/nodes"


@pytest.fixture
def doctor(cli, tmp_path):
    """Both machines go through recordings, as a site's good one does."""

    def run(built, *options, good=None, status):
        for name, each in (("node", built), ("good", good or server())):
            topomap.record(tmp_path / name, each.load())
        files = ("--from", tmp_path / "node", "--expect", tmp_path / "good")
        return cli("doctor", *files, *options, status=status)

    return run


def problems(result):
    return [f for f in result.json["findings"] if f["severity"] != "info"]


def bound_to(built, driver, address=GPU):
    link = built._tree.resolve(f"{PCI}/{address}") + "/driver"
    built._tree.links[link] = f"/sys/bus/pci/drivers/{driver}"
    return built


def without_nvml_entry(built):
    manifest = json.loads(built._tree.read("topomap.json"))
    del next(each for each in manifest["answers"] if each["question"] == "nvml")["data"][0]
    return json.dumps(manifest)


LOST = {
    "nouveau": ("nvidia", lambda b: bound_to(b, "nouveau")),
    "not listed": ("nvidia", lambda b: b.remove(f"{PROCFS}/{GPU}")),
    "excluded": ("nvidia", lambda b: b.set(f"{PROCFS}/{GPU}/information", "GPU Excluded: Yes")),
    "not in NVML": ("nvidia", lambda b: b.set("topomap.json", without_nvml_entry(b))),
    "not in KFD": ("amd", lambda b: b.remove(f"{KFD}/1")),
    "passed through": ("intel", lambda b: bound_to(b, "vfio-pci")),
}


@pytest.mark.parametrize(("vendor", "damage"), LOST.values(), ids=LOST)
def test_a_gpu_that_the_compute_driver_has_lost(vendor, damage, doctor):
    good, bad = server(vendor=vendor), damage(server(vendor=vendor))
    finding, *others = problems(doctor(bad, "--json", good=good, status=1))
    assert [each["code"] for each in others] == (["compute-skipped"] if vendor == "amd" else [])
    assert re.search(
        rf"compute driver \(gpu:0\): 3, without {GPU}.*; expected 4", finding["evidence"]
    )
    assert finding["pci"] == [GPU]
    doctor(good, good=bad, status=0)


@pytest.mark.parametrize("vendor", ["nvidia", "amd", "intel"])
def test_what_a_process_may_use_is_no_loss(vendor, doctor):
    limited = server(vendor=vendor, withheld=[1], partitions=2)
    if vendor == "amd":  # as a device cgroup does it
        limited._tree.add_unreadable(f"{KFD}/3/properties", 1)
        limited._tree.add_unreadable(f"{KFD}/4/properties", 1)
    doctor(limited, "--env", "CUDA_VISIBLE_DEVICES=0", good=server(vendor=vendor), status=0)


def far_interrupt(address, irq):
    built = server().set(f"{PCI}/{address}/msi_irqs/{irq}", "msi")
    return built.set(f"proc/irq/{irq}/smp_affinity_list", "5")


def test_the_good_machines_own_warnings(doctor):
    good = far_interrupt(GPU, 9)
    assert "has this too" in doctor(far_interrupt(GPU, 77), "--json", good=good, status=0).out
    doctor(far_interrupt("0000:14:00.0", 9), good=good, status=1)
    doctor(good, "--fail-on", "interrupts-far", good=good, status=1)
    narrow = FAULTS[f"{NIC} link width", "16", "4"]()
    doctor(narrow, good=narrow, status=1)  # An error stays one.


def renumbered(built, step):
    """Every bus is `step` higher, the roots' too."""

    def moved(text):
        return re.sub(r"(?<=0000:)[0-9a-f]{2}\b", lambda bus: f"{int(bus[0], 16) + step:02x}", text)

    old, built._tree = built._tree, MemoryTree()
    for path, data in old.files.items():
        built._tree.add_file(moved(path), moved(data.decode("latin-1")).encode("latin-1"))
    for path, target in old.links.items():
        built._tree.add_link(moved(path), moved(target))
    return built


@pytest.mark.parametrize("step", [1, 0x10])
def test_new_bus_numbers_are_info_and_hide_no_fault(step, doctor):
    (finding,) = doctor(renumbered(server(), step), "--json", status=0).json["findings"]
    assert "in the same slots" in finding["evidence"]
    narrow = renumbered(server().set(f"{PCI}/{GPU}/current_link_width", "8"), step)
    now = f"0000:{0x13 + step:02x}:00.0"
    found = problems(doctor(narrow, "--json", status=1))
    assert [(f["devices"], f["pci"], now in f["evidence"]) for f in found] == [
        (["gpu:0"], [now], True)
    ] * 2


def test_firmware_may_also_hide_a_root_of_the_chipset(doctor):
    doctor(renumbered(server(other_devices=1), 1), good=server(other_devices=2), status=0)


def test_no_name_means_two_cards(doctor):
    bad = without(server(), GPU).remove(f"{PROCFS}/{GPU}")
    bad.set(f"{PCI}/0000:14:00.0/current_link_width", "8")
    metrics = doctor(bad, "--format", "prometheus", status=1).out
    named = set(re.findall(r'device="([^"]+)".*pci="([^"]+)"', metrics))
    assert len(named) == len(dict(named)) and {(GPU, GPU), ("gpu:0", "0000:14:00.0")} <= named
    line = doctor(bad, "--format", "line", status=1).out
    assert line == f"unexpected: {GPU} GPU: missing; expected present (+2 more)\n"


def test_a_line_is_short_has_an_address_and_no_quotes(doctor):
    everywhere = with_nvlinks(server(), dict.fromkeys(range(4), 14))
    for bad in (everywhere, server(hide_locality=True), *(make() for make in FAULTS.values())):
        result = doctor(bad, "--format", "line", "--fail-on", "unexpected", status=1)
        assert re.fullmatch(r"""[^'"`$\n]{20,140}\n""", result.out)
    assert f"at {GPU}" in doctor(everywhere, "--format", "line", status=1).out
    assert doctor(server(), "--format", "line", status=0).out == "no problem found\n"


def test_ignore_and_fail_on(doctor, cli):
    acs = with_acs(server())
    doctor(acs, status=0)
    (finding,) = problems(doctor(acs, "--json", "--fail-on", " ACS-Redirect, link-slow,", status=1))
    assert finding["code"] == "acs-redirect"
    far = far_interrupt(GPU, 9)
    assert (
        "interrupts"
        not in doctor(far, "--ignore=interrupts-far", "--ignore=cpu-quota", status=0).out
    )
    assert "did you mean acs-redirect?" in cli("doctor", "--ignore", "acs_redirect", status=2).err
    assert "both" in cli("doctor", "--ignore=link-slow", "--fail-on=link-slow", status=2).err


@pytest.mark.parametrize(("kind", "status"), [("correctable", 0), ("nonfatal", 1), ("fatal", 1)])
def test_only_uncorrectable_errors_fail(kind, status, doctor):
    built = server().set(f"{PCI}/{PORT}/aer_dev_{kind}", "TOTAL_ERR_X 3")
    out = doctor(built, "--fail-on", "pcie-errors", "--format", "prometheus", status=status).out
    assert f'topomap_pcie_errors_total{{device="",kind="{kind}",pci="{PORT}"}} 3' in out


def test_the_codes_are_the_manuals_and_the_checks():
    table = re.findall(
        r"^\| (`.*?) \| (?:error|warning|info)", (ROOT / "docs/health.md").read_text(), re.M
    )
    assert sorted(re.findall(r"`(.*?)`", "".join(table))) == list(CODES)
    source = "".join(path.read_text() for path in ROOT.glob("topomap/health/*.py"))
    assert set(re.findall(r'(?:[Ff]inding|Unchecked)\(\s*"([\w-]+)"', source)) <= set(CODES)


def test_firmware_is_compared(doctor):
    old, new = (server().set("sys/class/infiniband/mlx5_0/fw_ver", v) for v in ("28.1", "28.2"))
    (finding,) = doctor(new, "--json", good=old, status=0).json["findings"]
    assert finding["evidence"] == f"{NIC} firmware (mlx5_0): 28.2; expected 28.1"


@pytest.mark.parametrize(
    "path", sampled(public("sysfs*/*", "hwloc-xml/*", "sites/*", "nccl-dumps/*"))
)
def test_no_public_machine_fails_against_itself(path):
    findings, _ = against(load_once(path), load_once(path))
    assert [each for each in findings if each.severity != "info"] == []


@pytest.mark.parametrize(
    ("name", "status"), [("nouveau", 1), ("seven-gpus", 1), ("renumbered", 0), ("two-faults", 1)]
)
def test_built_nodes(name, status, cli):
    good, node = (public_file(f"built/node-{each}.tar.gz") for each in ("good", name))
    line = cli("doctor", "--from", node, "--expect", good, "--format", "line", status=status).out
    assert ("0000:" in line) == bool(status)


def odd_machine(rng):
    built = server(withheld=rng.sample(range(4), rng.randint(0, 1)))
    for change in rng.sample(range(8), rng.randint(0, 3)):
        match change:
            case 0:
                built.set("sys/class/infiniband/mlx5_0/fw_ver", rng.choice("12"))
            case 1:
                built.set(f"{PCI}/{NIC}/current_link_width", rng.choice(["0", "8"]))
            case 2:
                with_nvlinks(built, rng.choice([None, {0: 17}]))
            case 3:
                built.set(
                    f"{NODE}/node0/meminfo", f"Node 0 MemTotal: {rng.randint(245, 256) << 20} kB"
                )
            case 4:
                built.set("proc/cpuinfo", "flags : hypervisor")
            case 5:
                without(built, "0000:24:00.0")
            case 6:
                built.set(f"{PCI}/{GPU}/device", "0x20b5")
    return profile((renumbered(built, 1) if rng.random() < 0.15 else built).load())


def test_the_index_of_groups_changes_no_answer():
    rng, groups, plain = random.Random(0), grouping.Groups(), []
    for number in range(80):
        groups.add(one := odd_machine(rng), [number])
        group = next((group for group in plain if not compare(group[0], one)), None)
        if group:
            group[:] = merged(group[0], one), [*group[1], number]
        else:
            plain.append([one, [number]])
    assert [members for _, members in groups.found] == [members for _, members in plain]
    assert 10 < len(plain) < 60


def test_machines_that_all_differ_are_not_compared_in_pairs(monkeypatch):
    calls = []
    monkeypatch.setattr(grouping, "compare", lambda *two: calls.append(two) or compare(*two))
    fleet = [server().set("sys/class/infiniband/mlx5_0/fw_ver", str(n)).load() for n in range(12)]
    assert len(topomap.diff(fleet).groups) == 12 and not calls
