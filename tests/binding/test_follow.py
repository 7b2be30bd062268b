"""`--follow` in real processes, over a built /sys and with a stand-in for PyTorch."""

import json
import shutil
import sys
import venv
from pathlib import Path

import pytest

from tests.helpers import ROOT, TOPOMAP, on_built, program, shell, two_gpus

TORCH = str(ROOT / "tests" / "drivers")
START = "import json, os, sys\ncpus = lambda: sorted(os.sched_getaffinity(0))\n"
SERVER = program("server_that_selects")


@pytest.fixture
def run(tmp_path):
    prefix = on_built(two_gpus(), tmp_path)

    def run(code, *arguments, python=(sys.executable,), follow=("--follow",), path=TORCH, **env):
        (script := tmp_path / "script.py").write_text(START + code)
        command = (TOPOMAP, "run", *follow, "--") if follow else ()
        result = shell(
            *prefix, *command, *python, script, *arguments, env={"PYTHONPATH": path, **env}
        )
        return json.loads(result.stdout), result.stderr

    return run


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_servers_workers_are_pinned_and_it_is_not(run, method):
    workers = [[1, [1], 1, None], [0, [0], 0, None]]
    assert run(SERVER, method) == ([*workers, [0, 1]], "")
    assert run(SERVER, method, "having selected one itself") == ([*workers, [1]], "")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        pytest.param(
            "from torch.cuda import set_device; set_device(1)", [1], id="an imported name"
        ),
        pytest.param(
            "import torch; torch.cuda.set_device(device='cuda:1')", [1], id="a keyword and a string"
        ),
        pytest.param(
            "import torch; torch.accelerator.set_device_idx(torch.device('cuda', 1))",
            [1],
            id="torch.accelerator",
        ),
        pytest.param(
            "import torch; os.environ['HIP_VISIBLE_DEVICES'] = '1,0'; torch.cuda.set_device(1)",
            [0],
            id="the variable changes after the import",
        ),
        pytest.param(
            "import torch; torch.cuda.set_device(1); torch.cuda.set_device(0)",
            [0, 1],
            id="two GPUs in turn",
        ),
        pytest.param(
            "import torch; torch.cuda.set_device(-1); torch.cuda.set_device(None)",
            [0, 1],
            id="no GPU",
        ),
        pytest.param(
            "import torch, topomap; torch.cuda.set_device(1); topomap.pin()", [1], id="then pin()"
        ),
        pytest.param(
            "import torch, topomap; topomap.pin(smt=False); torch.cuda.set_device(1)",
            [1],
            id="after pin()",
        ),
        pytest.param(
            "import torch, topomap; topomap.pin('cpu:0'); torch.cuda.set_device(1)",
            [0],
            id="after a pin to a named CPU",
        ),
        pytest.param(
            "import threading as T, torch; t = T.Thread(target=torch.cuda.set_device, args=[0])\n"
            "t.start(); t.join(); torch.cuda.set_device(1)",
            [1],
            id="first on another thread",
        ),
    ],
)
def test_ways_to_select(run, code, expected):
    assert run(f"{code}; print(cpus())") == (expected, "")


def test_it_pins_before_the_call_and_only_once(run):
    code = "torch.cuda.set_device(1); os.sched_setaffinity(0, {0}); torch.cuda.set_device(1)"
    assert run(f"import torch; {code}; print(torch.cuda.masks)") == ([[1], [0]], "")


def test_follow_in_python(run):
    first = "from torch.cuda import set_device\nimport topomap; topomap.follow()\n"
    assert run(first + "set_device(1); print(cpus())", follow=()) == ([1], "")
    lazy = "class Lazy(type(os)): __getattribute__ = None\nsys.modules['lazy'] = Lazy('lazy')\n"
    assert run(f"{lazy}{first}del sys.modules['lazy']; print(cpus())", follow=()) == ([0, 1], "")
    workers = [[1, [1], 1, None], [0, [0], 0, None]]
    assert run(first + SERVER, "spawn", "selected", follow=()) == ([*workers, [1]], "")


def test_another_environment_with_its_own_sitecustomize_and_topomap(run, tmp_path):
    venv.create(tmp_path / "env")
    (folder := tmp_path / "own").mkdir()
    (folder / "sitecustomize.py").write_text("mine = True")
    (next(tmp_path.glob("env/lib/*/site-packages")) / "topomap.py").write_text("mine = True")
    code = """import sitecustomize, importlib.util
quiet = [name for name in sys.modules if name.startswith(("torch", "topomap"))]
import topomap, torch; torch.cuda.set_device(1); import topomap
leaked = importlib.util.find_spec("psutil")
print(json.dumps([cpus(), quiet, sitecustomize.mine, topomap.mine, leaked]))"""
    result = run(code, python=(tmp_path / "env/bin/python",), path=f"{folder}:{TORCH}")
    assert result == ([[1], [], True, True, None], "")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("torch.cuda.set_device(5); torch.cuda.set_device(6)", "no device 'hip:5'"),
        ("import torch.xpu; torch.xpu.set_device(0)", "no device 'ze:0'"),
        ("os.environ['TOPOMAP_FOLLOW'] = '{'; torch.cuda.set_device(1)", "not pinned"),
        ("sys.version_info = (3, 8, 0); torch.cuda.set_device(1)", "needs Python 3.11"),
    ],
)
def test_a_failure_costs_one_warning(run, code, message):
    cpus, warnings = run(f"import torch; {code}; print(cpus())", python=(sys.executable, "-Werror"))
    assert cpus == [0, 1] and message in warnings and warnings.count("\n") == 1


def test_older_pythons(run):
    old = sorted(Path.home().glob(".pyenv/versions/3.[6-9].*/bin/python"))
    old += filter(
        None, (shutil.which(f"python3.{minor}", path="/usr/bin") for minor in range(6, 11))
    )
    if not old:
        pytest.skip("needs a Python before 3.11")
    for python in old:
        cpus, warnings = run(
            "import torch; torch.cuda.set_device(1); print(cpus())", python=(python,)
        )
        assert cpus == [0, 1] and "needs Python 3.11" in warnings and warnings.count("\n") == 1


def test_a_mask_that_something_else_made_is_respected(run):
    code = "import torch; torch.cuda.set_device(1); a = cpus()\n"
    code += "torch.cuda.set_device(0); print([a, cpus()])"
    found, warnings = run(code, python=("taskset", "-c", "0", sys.executable))
    assert found == [[0], [0]] and "bound this process to CPUs 0, far from gpu:1" in warnings


def test_a_program_that_selects_only_device_0_keeps_the_jobs_cores(run):
    code = "import torch; torch.cuda.set_device(0); print(cpus())"
    assert run(code) == ([0, 1], "")
    assert run(code, follow=("--follow", "--no-smt")) == run(code, LOCAL_RANK="0") == ([0], "")


USE = "import torch, threading; use = torch.cuda._lazy_init\n"


@pytest.mark.parametrize("code", ["use()", "(t := threading.Thread(target=use)).start(); t.join()"])
def test_a_worker_that_sees_one_gpu_is_pinned_as_the_runtime_starts(run, code):
    code = f"{USE}os.environ['HIP_VISIBLE_DEVICES'] = '1'; a = cpus(); {code}; print([a, cpus()])"
    assert run(code) == ([[0, 1], [1]], "")


@pytest.mark.parametrize(
    ("code", "count"),
    [
        pytest.param("", 0, id="no GPU is used"),
        pytest.param("use(); use()", 1, id="none is selected"),
        pytest.param("use(); torch.cuda.set_device(1)", 0, id="one is selected later"),
        pytest.param("use(); import topomap; topomap.pin('gpu:1')", 0, id="it pins itself"),
        pytest.param(
            "use(); os.fork() or sys.exit(); os.wait()", 1, id="a child does not repeat it"
        ),
        pytest.param(
            "import multiprocessing as m; (p := m.get_context('fork').Process(target=use)).start()",
            1,
            id="in a forked worker",
        ),
    ],
)
def test_a_process_that_was_never_pinned_says_so_as_it_ends(run, code, count):
    warnings = run(f"{USE}{code}\nprint(0)")[1]
    assert warnings.count("never pinned") == warnings.count("torch.cuda.set_device") == count


@pytest.mark.parametrize("error", ["TimeoutError", "ValueError"])
def test_a_signal_handlers_exception_reaches_the_program(run, error):
    code = f"""import signal, torch
def handler(*_): raise {error}
signal.signal(signal.SIGUSR1, handler)
def send(event, _, sent=[]):  # while topomap reads the machine, where it expects such errors
    if event == "open" and "local_cpu" in str(_[0]) and not sent:
        sent.append(1); os.kill(os.getpid(), signal.SIGUSR1); sum(range(9999))
sys.addaudithook(send)
try: torch.cuda.set_device(1)
except {error}: print(json.dumps([cpus(), signal.getsignal(signal.SIGUSR1) is handler]))"""
    assert run(code) == ([[1], True], "")


def test_a_handler_that_raises_does_not_cost_another_signal_its_handler(run):
    code = """import signal, torch
got = []
signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
signal.signal(signal.SIGUSR2, lambda *_: got.append(2))
def send(event, _, sent=[]):
    if event == "open" and "local_cpu" in str(_[0]) and not sent:
        sent.append(1); signal.raise_signal(signal.SIGUSR1); signal.raise_signal(signal.SIGUSR2)
sys.addaudithook(send)
try: torch.cuda.set_device(1)
except ZeroDivisionError: print(got)"""
    assert run(code) == ([2], "")


@pytest.mark.parametrize(("target", "within"), [("'gpu:0'", [0]), ("smt=False", [1])])
def test_a_gpu_that_is_first_selected_within_a_block_is_followed(run, target, within):
    code = f"import topomap, torch\nwith topomap.pinned({target}):\n"
    code += "    torch.cuda.set_device(1); a = cpus()"
    assert run(code + "\nprint([a, cpus()])") == ([within, [1]], "")


@pytest.mark.parametrize(
    ("context", "expected"),
    [("[gpus[1]]", [1]), ("devices=gpus", [0, 1]), ("[gpus[0]]", [0, 1])],
)
def test_an_unedited_pyopencl_program(run, beside_pocl, context, expected):
    code = f"""import pyopencl as cl
gpus = [d for p in cl.get_platforms() for d in p.get_devices() if d.type & cl.device_type.GPU]
try: cl.Context({context})
except cl.Error: pass  # The test driver makes no contexts, so this shows that the pin came first.
print(cpus())"""
    answers = ";".join(f"amd={gpu.pci.bus}:0:0" for gpu in two_gpus().load().gpus)
    cpus, said = run(code, **beside_pocl, TEST_ICD=answers)
    of_old_pyopencl = (  # It says this of the test driver, with or without topomap.
        "PyOpenCL WARNING: a clean-up operation failed (dead context maybe?)\n"
        "clReleaseContext failed with code -34\n"
    )
    assert (cpus, said.removeprefix(of_old_pyopencl)) == (expected, "")


@pytest.mark.parametrize("follow", [("--follow",), ()], ids=["run", "follow()"])
def test_pyopencl_works_as_before(run, follow):
    code = """import numpy, pyopencl as cl, pyopencl.array, pyopencl.tools, topomap
topomap.follow()
class Own(cl.Context):
    def __init__(self, devices): cl.Context.__init__(self, devices)
context = cl.create_some_context(False)
made = [context, cl.Context(dev_type=cl.device_type.CPU), Own(context.devices)]
made += [cl.CommandQueue(context).context, cl.Context.from_int_ptr(context.int_ptr)]
assert all(isinstance(each, cl.Context | None) for each in made) and not isinstance(1, cl.Context)
assert issubclass(Own, cl.Context) and type(made[2]) is Own and cl.Context._topomap_follows
assert {cl.Context: 1}[type(context)] and "devices" in dir(cl.Context)
array = cl.array.to_device(cl.CommandQueue(context), numpy.ones(4, "f"))
print([float((array * 2).get().sum()), cpus()])"""
    assert run(code, follow=follow)[0] == [8, [0, 1]]
