"""The manual's Slurm script, as printed, in a mount namespace with its own /etc and /run."""

import re
import shutil

import pytest

import topomap
from tests.health.fleet import GPU, server, without
from tests.helpers import ROOT, TOPOMAP, shell, wait_until
from tests.slurm import one_node_slurm

SCRIPT = re.search(r"```bash\n(#!/bin/sh.*?)```", (ROOT / "docs/health.md").read_text(), re.S)[1]


class Node:
    """Its `topomap` is the real one, looking at a built machine."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("run", "etc/topomap", "bin"):
            (folder / name).mkdir(parents=True)
        topomap.record(folder / "etc/topomap/good.tar.gz", server().load())
        self.program("script", SCRIPT)
        self.program("bin/logger", f'#!/bin/sh\necho "$*" >> {folder}/log')
        self.program("bin/topomap", f'#!/bin/sh\nexec {TOPOMAP} "$@" --from {folder}/node')
        inside = f"""mount -t overlay -o lowerdir={folder}/etc:/etc none /etc &&
            mount --bind {folder}/run /run && mount --bind {folder}/bin /usr/local/bin &&
            SLURM_CONF={folder}/slurm.conf exec {folder}/script"""
        self.check = self.program("check", f"#!/bin/sh\nexec unshare -rm sh -c '{inside}'")
        self.set(is_broken=False)
        if shell("unshare", "-rm", "sh", "-c", inside.partition("&&")[0], check=False).returncode:
            pytest.skip("needs a mount namespace")

    def program(self, name, text):
        (path := self.folder / name).write_text(text + "\n")
        path.chmod(0o755)
        return path

    def set(self, is_broken):
        built = without(server(), GPU) if is_broken else server()
        topomap.record(self.folder / "node", built.load())

    def reboot(self):
        shutil.rmtree(self.folder / "run/topomap-check")


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.fixture
def check(node):
    """With a stand-in for scontrol. Gives the status, and the node's reason."""
    reason = node.folder / "reason"
    reason.write_text("")
    scontrol = f"""#!/bin/sh
        case $1$3 in
        show*) echo NodeName=n; sed '1s/^/   Reason=/' {reason} ;;
        *DRAIN) echo "${{4#Reason=}}" > {reason} ;;
        *RESUME) : > {reason} ;;
        esac"""
    node.program("bin/scontrol", scontrol)

    def run():
        result = shell("env", "-i", "SLURMD_NODENAME=n", node.check, check=False)
        return result.returncode, reason.read_text().strip()

    return run


DRAINED = f"topomap: unexpected: {GPU} GPU: missing; expected present"


def test_two_failures_drain_and_it_resumes_once_a_boot(node, check):
    steps = [(1, ""), (0, ""), (1, ""), (1, DRAINED), (0, ""), (1, ""), (1, DRAINED), (0, DRAINED)]
    for status, reason in steps:
        node.set(is_broken=status)
        assert check() == (status, reason)
    node.reboot()
    assert check() == (0, "")


def test_a_reboot_is_not_cancelled(node, check):
    (node.folder / "reason").write_text(f"{DRAINED}\nState=IDLE+DRAIN+REBOOT_REQUESTED\n")
    assert check()[1].startswith(DRAINED)


OUTAGES = {
    "no topomap": lambda node: (node.folder / "bin/topomap").unlink(),
    "no Python modules": lambda node: node.program("bin/topomap", "#!/bin/sh\nexit 1"),
    "no recording": lambda node: (node.folder / "etc/topomap/good.tar.gz").unlink(),
    "half a recording": lambda node: node.program("etc/topomap/good.tar.gz", "\x1f"),
}


@pytest.mark.parametrize("outage", OUTAGES.values(), ids=OUTAGES)
def test_a_check_that_cannot_run_changes_nothing(outage, node, check):
    outage(node)
    assert [check(), check()] == [(2, "")] * 2
    (node.folder / "reason").write_text(DRAINED + "\n")
    assert check() == (2, DRAINED)
    assert (node.folder / "log").read_text().count("cannot check") == 3


@pytest.mark.large
def test_under_slurm(node, tmp_path, two_cores):
    def state():
        return shell("sinfo", "-h", "-o", "%T %E").stdout.strip()

    def after_checks():
        for _ in range(3):
            before = (status := tmp_path / "run/topomap-check/status").stat().st_mtime_ns
            wait_until(lambda before=before: status.stat().st_mtime_ns != before)
        return state()

    settings = f"HealthCheckProgram={node.check}", "HealthCheckInterval=3"
    with one_node_slurm(tmp_path, two_cores, *settings):
        node.set(is_broken=True)
        wait_until(lambda: state() == f"drained {DRAINED}")
        node.set(is_broken=False)
        wait_until(lambda: state() == "idle none")
        shell("scontrol", "update", "NodeName=localhost", "State=DRAIN", "Reason=new fans")
        (tmp_path / "run/topomap-check/resumed").unlink()
        for is_broken in (True, False):
            node.set(is_broken)
            assert after_checks() == "drained new fans"
