import collections
import gc
import json
import os
import pickle
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.helpers import FIXTURES, PUBLIC, ROOT, shell
from topomap.cli.main import main
from topomap.environ.launchers import rank_variables
from topomap.formats import archive
from topomap.vendors import visibility_variables


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--large", action="store_true", help="also test PyTorch, Ray and Slurm")


def pytest_configure():
    # A shell may start us with these ignored, and our children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        # Under nohup we still ignore it, but a handler does not pass to children.
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    # The guest takes minutes, so it starts first, and the rest runs beside it.
    items.sort(key=lambda item: item.path.name != "test_boot.py")
    for item in items:
        if "large" in item.keywords and not config.getoption("--large"):
            item.add_marker(pytest.mark.skip(reason="a large download: run scripts/test --large"))


def pytest_collection_finish():
    gc.freeze()  # The collector need not walk the modules and the tests again and again.


def pytest_terminal_summary(terminalreporter, config):
    """Say what did not run, with one line for each reason and not one for each test."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(report.longrepr[2] for report in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.line(f"Skipped {count}: {reason.removeprefix('Skipped: ')}")
    if not config.getoption("--all"):
        terminalreporter.line("--all adds the emulated kernel, the installs and the long sweeps")


@pytest.fixture(scope="session", autouse=True)
def recordings_are_unpacked_once():
    """Keep the files of each stored recording, since unpacking is most of the cost of loading.

    Every load gets a copy of its own. Archives that the tests write are always read afresh.
    """
    read_archive = archive.read_archive
    unpacked = {}

    def read_once(data, name):
        if not name.startswith((str(FIXTURES), str(PUBLIC))):
            return read_archive(data, name)
        if data not in unpacked:
            unpacked[data] = pickle.dumps(read_archive(data, name))
        return pickle.loads(unpacked[data])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(archive, "read_archive", read_once)
        yield


@pytest.fixture(autouse=True)
def plain_environment():
    """No variable of the host's, or of an earlier test's, decides anything."""
    before = dict(os.environ)
    chosen = (*visibility_variables(), *rank_variables())
    for name in before:
        if (
            name.startswith(
                (
                    "TOPOMAP_",
                    "OMP_",
                    "MKL_",
                    "OPENBLAS_",
                    "POCL_MAX",
                    "HSA_",
                    "NCCL_",
                    "UCX_",
                    "FI_",
                )
            )
            or name in chosen
        ):
            del os.environ[name]
    os.environ["COLUMNS"] = "80"
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""

    def run(*arguments, status=0):
        returned = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert status is None or returned == status, out + err
        document = json.loads(out) if "--json" in arguments and out else None
        return SimpleNamespace(status=returned, out=out, err=err, json=document)

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must fail on its input, and returns its one line."""

    def run(*arguments, status=2):
        result = cli(*arguments, status=status)
        assert result.out == "" and result.err.count("\n") == 1, result
        assert result.err.startswith("topomap: ")
        return result.err

    return run


@pytest.fixture(scope="session")
def drivers(tmp_path_factory):
    """A folder with the programs and libraries of tests/drivers, compiled."""
    folder, library = tmp_path_factory.mktemp("drivers"), ("-shared", "-fPIC")
    for source, target, flags in (
        ("opencl.c", "libtesticd.so", library),
        ("cuda.c", "libcuda.so.1", library),
        ("no-mempolicy.c", "no-mempolicy", ()),
        ("openmp.c", "openmp", ("-fopenmp",)),
        ("team.c", "libteam.so", (*library, "-fopenmp")),
    ):
        shell("cc", "-Wall", *flags, "-o", folder / target, ROOT / "tests" / "drivers" / source)
    return folder


@pytest.fixture
def two_cores():
    import topomap

    machine = topomap.load(opencl=False)
    if sum(bool(core & machine.allowed_cpus) for core in machine.cores) < 2:
        pytest.skip("needs two cores")
    return machine


@pytest.fixture
def beside_pocl(drivers, tmp_path):
    """Variables that register the test driver, and PoCL."""
    (folder := tmp_path / "vendors").mkdir()
    (folder / "a.icd").write_text(str(drivers / "libtesticd.so"))
    (folder / "pocl.icd").write_text(Path("/etc/OpenCL/vendors/pocl.icd").read_text())
    return {"OCL_ICD_VENDORS": str(folder)}
