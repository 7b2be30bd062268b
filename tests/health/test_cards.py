"""A Radeon or an Arc sits behind a switch on its own card. These machines are built."""

import pytest

import topomap
from tests.health.fleet import GPU, PORT, ROOT_PORT, SWITCH, off_the_bus, with_device
from tests.helpers import PCI
from topomap.health.doctor import report
from topomap.testing import build

SLOW = "2.5 GT/s PCIe"


def cards(vendor, slot=16, card=16, **files):
    """Three cards. The first has `card` lanes, and its slot `slot`."""
    shape = {"gpus_per_switch": 1, "nics_per_switch": 0, "packages": 1, "cores_per_node": 6}
    built = build(gpus=3, vendor=vendor, opencl=False, **shape)
    for root in "123":
        for bus in "123":
            folder = f"{PCI}/0000:{root}{bus}:00.0"
            built.set(f"{folder}/vendor", "0x1002" if vendor == "amd" else "0x8086")
            for end in ("current", "max") if vendor == "intel" and bus != "1" else ():
                built.set(f"{folder}/{end}_link_speed", SLOW).set(f"{folder}/{end}_link_width", "1")
    for address, lanes in ((ROOT_PORT, slot), (SWITCH, card)):
        built.set(f"{PCI}/{address}/max_link_width", str(lanes))
        built.set(f"{PCI}/{address}/current_link_width", str(min(slot, card)))
    for name, text in files.items():
        built.set(f"{PCI}/{GPU if name == 'gpu_busy_percent' else SWITCH}/{name}", str(text))
    return built


def codes(machine):
    return [finding.code for finding in report(machine)[0]]


def test_an_x8_card_in_its_best_slot(cli, tmp_path):
    file = cards("amd", card=8).write(tmp_path / "m.tar.gz")
    out = cli("doctor", "--from", file, "--format", "prometheus").out
    assert f'topomap_link_lanes{{device="gpu:0",pci="{GPU}"}} 8' in out and "findings{" not in out


def test_a_card_in_a_narrow_slot():
    machine = cards("intel", slot=4).load()
    assert codes(machine) == ["slot-limited"]
    assert [machine.link(gpu).width for gpu in machine.gpus] == [4, 16, 16]
    assert round(machine.interconnect.edges["gpu:1", "gpu:2"]["bandwidth"]) == 63
    assert [p.devices for p in topomap.plan(machine, pick=2)] == [("gpu:1",), ("gpu:2",)]
    (_, group), _ = topomap.diff(cards("intel").load(), machine)
    assert [line[:4] for line in group.differences] == [(f"{GPU} link width", "16", "4", True)]


WIDTHS = {
    "an idle Radeon at one lane": ("amd", 1, SLOW, 0, False),
    "an idle Radeon at a lower level": ("amd", 8, SLOW, 0, False),
    "a busy Radeon": ("amd", 1, SLOW, 99, True),
    "a Radeon at full speed": ("amd", 8, "32.0 GT/s PCIe", 0, True),
    "an Arc": ("intel", 1, SLOW, 0, True),
}


@pytest.mark.parametrize(("vendor", "lanes", "speed", "busy", "fails"), WIDTHS.values(), ids=WIDTHS)
def test_a_narrow_link_needs_evidence(vendor, lanes, speed, busy, fails, tmp_path):
    built = cards(vendor, current_link_width=lanes, current_link_speed=speed, gpu_busy_percent=busy)
    topomap.record(tmp_path / "r", built.load())
    findings, unchecked = report(machine := topomap.load(tmp_path / "r"))
    assert [(f.code, GPU in f.evidence) for f in findings] == [("link-narrow", True)] * fails
    assert any("save power" in each.reason for each in unchecked) != fails
    assert len(topomap.diff(cards(vendor).load(), machine).groups) == 1 + fails
    assert (machine.paths.pcie_bandwidth(*(gpu.pci for gpu in machine.gpus[:2])) < 60) == fails


@pytest.mark.parametrize(("levels", "found"), [("sclk", ["link-narrow"]), ("sclk pcie", [])])
def test_a_gpu_without_power_levels_for_its_link_does_not_rest_it(levels, found, tmp_path):
    built = cards("amd", current_link_width=1)
    for name in levels.split():
        built.set(f"{PCI}/{GPU}/pp_dpm_{name}", "0: *")
    topomap.record(tmp_path / "r", built.load())
    assert codes(topomap.load(tmp_path / "r")) == found


def test_a_chipset_is_no_part_of_a_card():
    built = with_device(cards("amd", card=4), "0000:12:01.0", 0x060400, SWITCH)
    machine = with_device(built, "0000:14:00.0", 0x0C0330, "0000:12:01.0", vendor="0x1022").load()
    assert machine.link("gpu:0").width == 16 and codes(machine) == ["link-bottleneck"]


def test_the_gpu_itself_is_still_checked():
    assert codes(off_the_bus(cards("amd"), GPU).load()) == ["link-down"]
    for address in (GPU, PORT):
        counted = cards("amd").set(f"{PCI}/{address}/aer_dev_fatal", "TOTAL_ERR_FATAL 1")
        assert codes(counted.load()) == ["pcie-errors"]
