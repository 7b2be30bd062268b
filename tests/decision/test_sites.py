"""The lines of docs/clusters.md, rank by rank, against the bindings that the sites publish."""

import re

import pytest

import topomap
from tests.deciding import decided
from tests.helpers import ROOT, public_file
from topomap import CpuSet
from topomap.cli.common import plan_options
from topomap.cli.main import parser_of
from topomap.testing import build

PAGE = (ROOT / "docs" / "clusters.md").read_text()
TABLE = PAGE.partition("| Site | Line |")[2].partition("\n\n")[0]
LINES = dict(re.findall(r"^\| ([^|]+) \| `.* topomap run (.*) -- ", TABLE, re.MULTILINE))
LUMI = [CpuSet.from_mask(m) for m in re.search(r"mask_cpu:([^`]+)", PAGE)[1].split(",")]
AURORA = re.search(r"list:([^`]+)", PAGE)[1].split(":")
SLURM = ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")
PALS, FLUX = ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"), ("FLUX_TASK_LOCAL_ID", "FLUX_JOB_SIZE")
REVERSED = {"packages": 1, "nodes_per_package": 4, "gpus": [3, 2, 1, 0], "gpus_per_switch": 1}
APUS = [CpuSet(n + 24 * r + t for n in range(24) if n % 8 for t in (0, 96)) for r in range(4)]

SITES = {  # the machine, the launcher, and each rank's CPUs
    "Frontier, LUMI": ("hwloc-xml/eas-tioga.xml", SLURM, LUMI),
    "Perlmutter": (REVERSED, SLURM, [f"{n}-{n + 15},{n + 64}-{n + 79}" for n in range(0, 64, 16)]),
    "Polaris": (REVERSED | {"cores_per_node": 8}, PALS, ["0-7", "8-15", "16-23", "24-31"]),
    "Aurora": ({"cores_per_node": 52, "gpus": 6, "vendor": "intel", "partitions": 2}, PALS, AURORA),
    "JUWELS Booster": ("sites/topo.jwb0001.xml", SLURM, ["12-23", "0-11", "36-47", "24-35"]),
    "El Capitan": ("hwloc-xml/tuo.SPX.xml", FLUX, APUS),
    "Alps": (
        {"packages": 4, "cores_per_node": 72, "threads_per_core": 1, "gpus": 4},
        SLURM,
        ["0-71", "72-143", "144-215", "216-287"],
    ),
}


@pytest.mark.parametrize("site", sorted(LINES.keys() | SITES))
def test_a_sites_line(site, tmp_path):
    source, names, expected = SITES[site]
    path = public_file(source) if isinstance(source, str) else build(**source).write(tmp_path / "m")
    args, is_bound = parser_of("run").parse_args(LINES[site].split()), "closest" in LINES[site]
    for rank, cpus in enumerate(map(CpuSet, expected)):
        env = dict(zip(names, (str(rank), str(len(expected))), strict=True), FLUX_JOB_NNODES="1")
        machine = topomap.load(path, env=env)
        seen = {"mask": cpus, "found": cpus, "launcher_mask": machine.cpus} if is_bound else {}
        (binding,), warnings, *_ = decided(
            machine, seen, isolate=args.isolate, **plan_options(args)
        )
        gpu = machine.catalog.visible[3 - rank if is_bound else rank]
        assert (binding.placement.cpus, binding.placement.devices) == (cpus, (gpu.name,))
        assert not list(warnings)
