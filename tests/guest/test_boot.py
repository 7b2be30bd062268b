"""Boots the two-socket guest once, and runs inside.py there."""

import platform
import re
import sys

import pytest

from tests.helpers import ROOT, shell


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the guest runs this host's programs")
def test_on_a_real_two_socket_kernel(drivers):
    inside = ROOT / "tests" / "guest" / "inside.py"
    pytest_there = (sys.executable, "-m", "pytest", "-v", "--noconftest", "--assert=plain", "-l")
    result = shell(
        ROOT / "scripts" / "numa-guest",
        *("env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", f"DRIVERS={drivers}"),
        *(*pytest_there, "-p", "no:cacheprovider", "--durations=0", inside),
        env={"NUMA_GUEST_TIMEOUT": "1800"},
        timeout=1900,
        cwd=ROOT,
    )
    print(result.stdout)
    expected = re.findall(r"^def (test_\w+)", inside.read_text(), re.MULTILINE)
    assert set(re.findall(r"::(test_\w+)\S* PASSED", result.stdout)) == set(expected)
