import io
import shlex
from xml.etree import ElementTree

import networkx
import pytest

import topomap
from tests.helpers import AMD_SERVER, SERVER, VM, hwloc_xml, load_once, public, public_file, sampled
from topomap.testing import build
from topomap.views.matrix import build_matrix, matrix_text
from topomap.views.terminal_tree import tree_text

SVG = "{http://www.w3.org/2000/svg}"


@pytest.mark.parametrize("command", ["devices", "show", "plan", "matrix", "info", "doctor"])
@pytest.mark.parametrize("path", [SERVER, AMD_SERVER, VM], ids=lambda path: path.name)
def test_80_columns_and_no_colour(cli, command, path):
    text = cli(command, "--from", path, status=None).out
    assert 0 < max(map(len, text.splitlines())) <= 80 and "\x1b" not in text


def test_a_big_server_fits_on_a_screen(cli):
    tree = cli("show", "--from", SERVER).out
    assert len(tree.splitlines()) <= 24 and all(f"gpu:{n}" in tree for n in range(8))
    assert "bridge 0000:12:00.0" in cli("show", "--all", "--from", SERVER).out


def test_with_no_gpu_it_points_to_a_machine_that_exists(cli, tmp_path):
    text = cli("devices", "--from", build(cores_per_node=1).write(tmp_path / "m")).out
    assert "No GPU" in text and "gpu:7" in cli(*text.splitlines()[-1].split()[1:]).out


@pytest.mark.parametrize("path", sampled(public("sysfs*/*", "hwloc-xml/*")))
def test_every_public_machine_can_be_drawn(path):
    machine = load_once(path)
    picture = ElementTree.fromstring(topomap.svg(topomap.plan(machine)))
    tips = [title.text for title in picture.iter(f"{SVG}title")]
    assert sum(tip.startswith("core:") for tip in tips) == len(machine.cores)
    texts = tree_text(machine), tree_text(machine, True), matrix_text(build_matrix(machine))
    assert all(gpu.name in text for gpu in machine.gpus for text in (*texts, " ".join(tips)))


def fills(picture, title):
    groups = ElementTree.fromstring(picture).iter(f"{SVG}g")
    group = next(g for g in groups if (g.findtext(f"{SVG}title") or "").startswith(title))
    return {rect.get("fill") for rect in group.findall(f"{SVG}rect")}


def test_a_plan_colours_each_workers_cores_like_its_gpu():
    picture = topomap.svg(topomap.plan(topomap.load(SERVER, allowed_cpus="1-127,129-255")))
    assert fills(picture, "core:127,") == fills(picture, "gpu:7 ") != fills(picture, "gpu:6 ")
    assert fills(picture, "core:0,") == {"#c9ccd2"}
    assert picture._repr_svg_() == picture and "href" not in picture


def test_graphml_reads_back(cli):
    graph = networkx.read_graphml(io.StringIO(cli("show", "--format", "graphml", "--from", VM).out))
    assert set(graph.edges) == set(load_once(VM).graph.edges)


def test_matrix(cli):
    document = cli("matrix", "--json", "--from", SERVER).json
    row = document["pcie_paths"]["gpu:0"]
    assert [row[f"gpu:{n}"] for n in (0, 1, 2, 4)] == ["X", "PIX", "NODE", "SYS"]
    assert document["paths"]["gpu:0"]["gpu:4"] == "NV18"
    assert cli("matrix", "--json", "--from", AMD_SERVER).json["paths"]["gpu:0"]["gpu:1"] == "XGMI"
    assert cli("matrix", "--json", "--from", VM).json["pcie_paths"]["gpu:0"]["gpu:1"] == "?"


@pytest.mark.parametrize(
    ("name", "key", "other", "kind"),
    [
        ("nvidiaDGX2", "paths", "gpu:15", "NV6"),
        ("nvidiaDGX2", "pcie_paths", "gpu:1", "PIX"),
        ("nvidiaDGX2", "pcie_paths", "gpu:2", "PXB"),
        ("turin-4gpu-nvml", "paths", "gpu:3", "NV6"),
        ("power8gpudistances", "paths", "gpu:1", "NV2"),
        ("p4d.24xl-topo", "pcie_paths", "gpu:1", "PHB"),
        ("eas-tioga", "paths", "gpu:1", "XGMI"),
    ],
)
def test_paths_in_hwloc_files(cli, name, key, other, kind):
    document = cli("matrix", "--json", "--from", public_file(f"hwloc-xml/{name}.xml")).json
    assert document[key]["gpu:0"][other] == kind


def test_text_from_a_file_stays_text(cli, tmp_path):
    nasty = "[red]&lt;script&gt;&amp;$(id)'&#x9b;2J&#10;x"
    text = hwloc_xml(build(gpus=1).load())
    text = text.replace("NVIDIA H100 80GB HBM3", nasty).replace('"mlx5_0"', f'"{nasty}"')
    (file := tmp_path / "m.xml").write_text(text)
    for command in ("devices", "show", "plan", "matrix", "info"):
        output = cli(command, "--from", file).out
        assert "[red]<script>" in output and output.replace("\n", "").isprintable()
    for form in ("svg", "graphml", "hwloc-xml"):
        root = ElementTree.fromstring(cli("show", "--format", form, "--from", file).out)
        assert not [element for element in root.iter() if "script" in element.tag]
    line = cli("run", "--dry-run", "--nic", "--from", file).out.splitlines()[-1]
    assert r"NCCL_IB_HCA==[red]<script>&$(id)'\x9b2J\nx" in shlex.split(line)
