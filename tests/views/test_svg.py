"""The picture is read back as a viewer would see it: by its text, and by what encloses that."""

import itertools
import re
import unicodedata
from xml.etree import ElementTree

import pytest

import topomap
from tests.helpers import SERVER, VM, hwloc_xml, load_once, public, public_file, sampled
from topomap import CpuSet
from topomap.testing import build

SVG = "{http://www.w3.org/2000/svg}"
OTHERS = public("sysfs*/*", "hwloc-xml/*", "sites/*", "nccl-dumps/*", "built/*")
MACHINES = [pytest.param(path, id=path.name) for path in (SERVER, VM)] + sampled(OTHERS)
ADVANCE = 0.6021  # of DejaVu Sans Mono and Menlo, the widest of the picture's fonts


def drawn(subject):
    return ElementTree.fromstring(topomap.svg(subject))


def tip(group):
    return group.findtext(f"{SVG}title") or ""


def groups(parent, pattern):
    return [group for group in parent.iter(f"{SVG}g") if re.match(pattern, tip(group))]


def texts(group):
    return [text.text for text in group.iter(f"{SVG}text")]


def cores_in(machine, group):
    numbers = (texts(core)[0] for core in groups(group, "core:"))
    return CpuSet().union(*(machine.cores[int(number)] for number in numbers))


def near(group, word="near"):
    found = re.search(rf"{word} (?:gpu|numa):([\d,-]+)", " ".join(texts(group)).replace(", ", ","))
    return set(CpuSet(found[1])) if found else set()


def core_boxes(picture):
    return groups(picture, r"(part of )?l3:|\d+ cores?\n")


@pytest.mark.parametrize("path", MACHINES)
def test_every_label_agrees_with_the_cpus_command(path):
    machine = load_once(path)
    picture, cpus = drawn(machine), machine.cpus_near
    cores = {int(texts(core)[0]): tip(core) for core in groups(picture, "core:")}
    assert sorted(cores) == list(range(len(machine.cores)))
    assert all(text.split("\n")[0].endswith(f" {cpus(f'core:{n}')}") for n, text in cores.items())
    placed = {int(g.name[4:]): cpus(g.name) for g in machine.gpus if g.locality != "unknown"}
    assert sum(len(groups(box, "core:")) for box in core_boxes(picture)) == len(cores)
    for box in core_boxes(picture):
        for core in groups(box, "core:"):
            own = cores_in(machine, core)
            expected = {gpu for gpu, nearby in placed.items() if own & nearby}
            assert near(box) == {gpu for gpu in expected if machine.gpus[gpu].cpus}
            assert near(box, "nearest to") == expected - near(box)
    for box in groups(picture, "(part of )?(l3|package):"):
        part, name = re.match(r"(part of )?(\S+)", texts(box)[0]).groups()
        assert cores_in(machine, box) <= cpus(name)
        assert (cores_in(machine, box) == cpus(name)) == (not part)
    for panel in groups(picture, r"numa:\d+\n.* · CPUs "):
        nearby = cpus(texts(panel)[0])
        assert cores_in(machine, panel) == nearby and tip(panel).endswith(f" {nearby}")
        for gpu in groups(panel, "gpu:"):
            assert cpus(texts(gpu)[0].split()[0]) <= nearby
    for chip in groups(picture, r"(?s)numa:\d+\n.*\nnear numa:"):
        assert cpus(texts(chip)[0]) == cpus(*(f"numa:{n}" for n in near(chip)))


def test_an_l3_that_spans_nodes_is_labelled_by_its_parts(cli):
    file = public_file("sites/ipa20.xml")
    picture = ElementTree.fromstring(cli("show", "--format", "svg", "--from", file).out)
    labelled = [box for box in core_boxes(picture) if near(box)]
    assert [near(box) for box in labelled] == [{1}, {0}, {3}, {2}]
    for box in labelled:
        printed = cli("cpus", f"gpu:{min(near(box))}", "--from", file).out
        assert cores_in(load_once(file), box) == CpuSet(printed.strip())
    assert [len(groups(box, "numa:")) for box in groups(picture, "package:")] == [4, 4]


def assert_fits(group, box=None, x=0.0, y=0.0, lines=None):
    """Text and boxes lie within the box around them, and no two lines overlap."""
    is_root, lines = lines is None, [] if lines is None else lines
    dx, dy = map(float, re.findall(r"[-\d.]+", group.get("transform", "0 0")))
    x, y = x + dx, y + dy

    def check(area, what):
        margins = (area[0] - box[0], area[1] - box[1], box[2] - area[2], box[3] - area[3])
        assert min(margins) > -0.05, what

    if rects := group.findall(f"{SVG}rect"):
        sizes = [[float(r.get(key)) for key in ("x", "y", "width", "height")] for r in rects]
        left, top, right, bottom = zip(*((a, b, a + w, b + h) for a, b, w, h in sizes), strict=True)
        own = x + min(left), y + min(top), x + max(right), y + max(bottom)
        if box:
            check(own, tip(group))
        if tip(group) or not box or len(rects) == 1:  # a matrix's heads are outside its rows
            box = own
    for text in group.findall(f"{SVG}text"):
        px, left, base = float(text.get("font-size")), float(text.get("x")), float(text.get("y"))
        cells = sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text.text)
        area = x + left, y + base - 0.8 * px, x + left + cells * px * ADVANCE, y + base + 0.2 * px
        check(area, text.text)
        lines.append(area)
    for child in group.findall(f"{SVG}g"):
        assert_fits(child, box, x, y, lines)
    if is_root:
        lines.sort(key=lambda area: area[1])
        for n, one in enumerate(lines):
            level = itertools.takewhile(lambda other, end=one[3]: other[1] < end, lines[n + 1 :])
            assert all(other[0] >= one[2] or other[2] <= one[0] for other in level)


@pytest.mark.parametrize("path", MACHINES)
def test_text_stays_in_its_box(path):
    machine = load_once(path)
    assert_fits(drawn(machine))
    assert_fits(drawn(topomap.plan(machine)))


@pytest.mark.parametrize("name", ["W" * 300, "网卡" * 40, "&lt;b&gt;x " * 30])
def test_a_long_name_stays_text_in_its_box(tmp_path, name):
    xml = hwloc_xml(load_once(SERVER)).replace('"mlx5_0"', f'"{name}"')
    (file := tmp_path / "m.xml").write_text(xml, encoding="utf-8")
    picture = drawn(topomap.load(file))
    assert_fits(picture)
    assert any(text.endswith("…") for text in texts(picture))
    tags = {element.tag.removeprefix(SVG) for element in picture.iter()}
    assert tags == {"svg", "g", "title", "rect", "path", "text"}


def test_ranks_that_share_a_gpu_are_told_apart():
    plan = topomap.plan(load_once(SERVER), 16)
    picture = drawn(plan)
    assert_fits(picture)
    for worker in plan:
        (gpu,) = groups(picture, f"{worker.devices[0]} ")
        assert f"rank {worker.rank}" in texts(gpu)
        assert len({rect.get("fill") for rect in gpu.iter(f"{SVG}rect")}) == 3
        cores = [core for core in groups(picture, "core:") if f"r{worker.rank}" in texts(core)]
        assert CpuSet().union(*(cores_in(plan.machine, core) for core in cores)) == worker.cpus


def test_ranks_that_share_a_core_are_all_shown():
    picture = drawn(topomap.plan(build(cores_per_node=1, threads_per_core=1, gpus=2).load(), 4))
    assert_fits(picture)
    for core in groups(picture, "core:"):
        assert texts(core)[1].endswith("+")
        assert len({rect.get("fill") for rect in core.iter(f"{SVG}rect")}) == 2


def test_a_rank_is_shown_with_its_partition():
    picture = drawn(topomap.plan(load_once(public_file("hwloc-xml/tuo.CPX.xml"))))
    assert "rank 7 gpu:1.1" in texts(groups(picture, "gpu:1 ")[0])


@pytest.mark.parametrize("path", MACHINES)
def test_a_rank_is_shown_with_each_of_its_nics_by_name(path):
    plan = topomap.plan(load_once(path), nic=True)
    chips = [texts(group) for group in drawn(plan).iter(f"{SVG}g") if "\n" in tip(group)]
    for worker in plan:
        rank = f"rank {worker.rank}"
        for nic in worker.nics:
            assert any(f"{rank} {nic}" in c or (c[0] == nic and rank in c) for c in chips), nic


def test_a_gpu_whose_cpus_are_offline_is_not_called_near():
    picture = drawn(load_once(public_file("sites/nvml-4gpu.xml")))
    assert not any(near(box) for box in core_boxes(picture))
    assert set().union(*(near(box, "nearest to") for box in core_boxes(picture))) == {0, 1, 2, 3}


def test_gpus_that_are_all_linked_alike_take_one_line():
    (panel,) = groups(drawn(load_once(SERVER)), "GPU links")
    assert texts(panel)[1:] == ["every pair of gpu:0-7: NVLink, 18 links, 450 GB/s each way"]


def test_a_file_that_records_no_links_says_so():
    picture = drawn(load_once(public_file("hwloc-xml/coral-lassen.xml")))
    assert "GPU links: no NVLink or xGMI is known" in texts(picture)


@pytest.mark.parametrize("path", MACHINES)
def test_links_agree_with_the_paths(path):
    machine = load_once(path)
    picture, expected = drawn(machine), {}
    for a, b in itertools.permutations(machine.gpus, 2):
        if (found := machine.paths.between(a.pci, b.pci)).kind in ("NVLink", "xGMI"):
            expected[a.name, b.name] = found
    shown = {}
    for cell in groups(picture, "link "):
        one, other, text = re.match(r"link (\S+) to (\S+): (.*)", tip(cell)).groups()
        shown[one, other] = text
        speed = expected[one, other].bandwidth
        assert not speed or texts(cell) == [f"{speed:.0f}"]
    for line in texts(picture):
        if found := re.match(r"every pair of gpu:(\S+): (.*)", line):
            names = [f"gpu:{n}" for n in CpuSet(found[1])]
            shown |= dict.fromkeys(itertools.permutations(names, 2), found[2])
    assert shown.keys() == expected.keys()
    for pair, text in shown.items():
        kind, links, *_ = expected[pair]
        assert text.startswith(f"{kind}, {links} link" if links else kind)


def test_hbm_is_beside_its_cores():
    picture = drawn(load_once(public_file("sites/topo.dp-intelmax01-flat.xml")))
    for node in range(8):
        panel, chip = groups(groups(picture, f"numa:{node}\n")[0], "numa:")
        assert groups(panel, "core:")
        assert texts(chip) == [f"numa:{node + 8}", "16 GiB HBM", f"near numa:{node}"]
