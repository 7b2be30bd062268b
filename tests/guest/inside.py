"""Tests that run as root inside scripts/numa-guest. They change the machine."""

import contextlib
import ctypes
import json
import mmap
import os
import re
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import topomap
from tests.helpers import PRINT_CPUS, TOPOMAP, masks, program, python, shell
from topomap import CpuSet
from topomap.cli.main import main
from topomap.testing import build

GPUS = "0000:23:00.0", "0000:43:00.0"
CGROUP = Path("/sys/fs/cgroup")
# Touches 8 MB, and then prints its CPUs and its memory map.
TOUCH = """BEGIN { s = "x"; for (i = 0; i < 23; i++) s = s s
    while ((getline line < "/proc/self/status") > 0) if (line ~ /^Cpus_allowed_list/) print line
    while ((getline line < "/proc/self/numa_maps") > 0) print line }"""


@pytest.fixture(autouse=True)
def only_in_the_guest():
    assert os.environ.get("OUT") == "/run/out", "run these through tests/guest/test_boot.py"


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        status = main([*map(str, arguments), "--json", "--no-opencl"])
        return json.loads(capsys.readouterr().out) | {"status": status}

    return run


def largest_mapping(text):
    """The policy and the nodes of the largest anonymous mapping in a numa_maps."""
    lines = [line for line in text.splitlines() if " anon=" in line]
    line = max(lines, key=lambda line: int(re.search(r"anon=(\d+)", line)[1]))
    return line.split()[1], {int(node) for node in re.findall(r" N(\d+)=", line)}


def worker(*options, prefix=()):
    result = shell(*prefix, TOPOMAP, "run", *options, "--", "awk", TOUCH)
    return result.stdout.split()[1], *largest_mapping(result.stdout), result.stderr


@contextlib.contextmanager
def cgroup(**settings):
    """A command prefix that runs in a new cgroup."""
    (CGROUP / "cgroup.subtree_control").write_text("+cpuset +cpu")
    (group := CGROUP / "job").mkdir()
    for name, value in settings.items():
        (group / name.replace("_", ".")).write_text(value)
    yield "sh", "-c", f'echo $$ > {group}/cgroup.procs; exec "$@"', "sh"
    group.rmdir()


def test_the_machine():
    machine = topomap.load(opencl=False)
    assert [(str(g.pci), str(g.cpus)) for g in machine.gpus] == [
        (GPUS[0], "0-7"),
        (GPUS[1], "8-15"),
    ]
    assert [str(node.cpus) for node in machine.numa_nodes] == ["0-7", "8-15", ""]
    assert machine.numa_nodes[0].distances == {0: 10, 1: 21, 2: 17}
    assert len(machine.cores) == 8 and not machine.warnings


def test_nics_a_bond_and_a_vlan(tmp_path):
    def chosen(*steps):
        shell("sh", "-ec", "; ".join(f"ip {step}" for step in steps))
        topomap.record(file := tmp_path / "r.tar.gz", machine := topomap.load(opencl=False))
        plan = topomap.plan(machine, nic=True)
        assert plan == topomap.plan(topomap.load(file), nic=True)
        return [worker.nic for worker in plan]

    near, far = sorted(("eth0", "eth1"), key=lambda name: topomap.load().device(name).cpus.first)
    assert chosen() == [None, None]
    up = (f"link set {name} up" for name in (near, far))
    assert chosen(*up, f"address add 192.0.2.1/28 dev {far}") == [far, far]
    assert chosen(f"address add 192.0.2.17/28 dev {near}") == [near, far]
    steps = ("address flush {}", "link set {} down", "link set {} master team")
    join = (step.format(name) for name in (near, far) for step in steps)
    bond = ("link add team type bond", *join, "link set team up")
    vlan = ("link add link team name team.5 type vlan id 5", "link set team.5 up")
    assert chosen(*bond, *vlan, "address add 192.0.2.1/28 dev team") == ["team"] * 2
    assert chosen("address flush team", "address add 192.0.2.1/28 dev team.5") == ["team.5"] * 2
    ucx = shell(TOPOMAP, "run", "--nic", "--strict", "ucx_info", "-p", "-u", "t")
    assert "tcp/team.5" in ucx.stdout and "WARN" not in ucx.stdout + ucx.stderr
    shell("ip", "link", "delete", "team")


def test_a_worker_for_the_second_gpu():
    assert worker("--near", "gpu:1", prefix=("taskset", "-c", "0-15")) == (
        "8-15",
        "default",
        {1},
        "",
    )


def test_memory_policies():
    assert worker("--near", "gpu:1", "--memory", "bind")[1:3] == ("bind:1", {1})
    assert worker("--near", "gpu:1", "--memory", "preferred")[1:3] == ("prefer:1", {1})
    assert worker("--memory", "interleave")[1:3] == ("interleave:0-1", {0, 1})
    with topomap.pinned(memory="preferred"):
        assert "prefer (many):0-1" in Path("/proc/self/numa_maps").read_text()
    assert "prefer" not in Path("/proc/self/numa_maps").read_text()


def test_earlier_threads_move_and_their_pages_follow():
    go, pages = threading.Event(), mmap.mmap(-1, 4 << 20)

    def touch():
        go.wait()
        pages[::4096] = b"x" * (len(pages) // 4096)

    with topomap.pinned("gpu:0"):
        (thread := threading.Thread(target=touch)).start()
        with topomap.pinned("gpu:1"):
            assert CpuSet(os.sched_getaffinity(thread.native_id)) == CpuSet("8-15")
            go.set()
            thread.join()
    assert re.search(r"/dev/zero.* N1=1024 ", Path("/proc/self/numa_maps").read_text())


def test_a_pinned_parent_starts_workers_on_the_other_node():
    with topomap.pinned("gpu:0"):
        assert set(masks(shell(TOPOMAP, "run", "--per-gpu", *PRINT_CPUS))) == {
            CpuSet("0-7"),
            CpuSet("8-15"),
        }


def test_a_cgroup_cpuset_and_quota():
    with cgroup(cpuset_cpus="0-5", cpuset_mems="0", cpu_max="400000 100000") as inside:
        workers = json.loads(shell(*inside, TOPOMAP, "plan", "--json").stdout)["workers"]
        assert worker("--near", "gpu:1", "--memory", "bind", prefix=inside)[:3] == (
            "0-5",
            "bind:0",
            {0},
        )
    found = [(w["cpus"], w["fit"], w["memory_nodes"], w["threads"]) for w in workers]
    assert found == [("0-3", "local", [0], 2), ("4-5", "remote", [0], 1)]


POOL = """
import json, os, topomap
{before}
import numpy, threadpoolctl
{after}
counts = [os.environ.get(f"{{name}}_NUM_THREADS") for name in ("OMP", "MKL")]
print(json.dumps([threadpoolctl.threadpool_info()[0]["num_threads"], *counts]))
"""


def test_thread_counts_under_a_real_quota():
    rank = {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    with cgroup(cpu_max="400000 100000") as inside:

        def pool(env=None, before="", after=""):
            code = POOL.format(before=before, after=after)
            return json.loads(shell(*inside, sys.executable, "-c", code, env=env).stdout)

        assert pool(after="topomap.pin('gpu:1')") == [4, None, "4"]
        assert pool(rank, before="topomap.pin()") == [2, "2", None]
        show = ("sh", "-c", "echo $TOPOMAP_THREADS,$OMP_NUM_THREADS,$MKL_NUM_THREADS")
        for flags, expected in (("--near gpu:1", "4,,4"), ("--near gpu:1 --slice", "2,2,")):
            assert shell(*inside, TOPOMAP, "run", *flags.split(), *show).stdout.strip() == expected


def test_the_floor():
    with cgroup(cpuset_cpus="0-9") as inside:
        cpus, _, _, warning = worker("--near", "gpu:1", prefix=inside)
    assert cpus == "0-9" and "distant ones are used" in warning


LOADERS = """
import json, os, topomap
topomap.pin()
for request in ({"rank": 1, "size": 2}, {"cores_per_worker": 1}, {"device": "gpu:0"}):
    if not os.fork():
        topomap.pin(**request)
        print(topomap.CpuSet(os.sched_getaffinity(0)), flush=True)
        os._exit(0)
    os.wait()
"""


def test_a_share_stays_a_share():
    # The slice is node 1. Its second rank has 12-15, and that rank's children divide those.
    rank = ("env", "LOCAL_RANK=1", "LOCAL_WORLD_SIZE=2", sys.executable, "-c", LOADERS)
    result = shell(TOPOMAP, "run", "--slice", "--devices", "gpu:1", *rank)
    assert result.stdout.split()[:2] == ["14-15", "12-13"]
    assert CpuSet(result.stdout.split()[2]) <= CpuSet("0-7")


def test_masked_nodes():
    hide = 'mount -t tmpfs none /sys/devices/system/node && exec "$@"'
    inside = ("unshare", "--mount", "sh", "-c", hide, "sh")
    assert worker("--near", "gpu:1", "--memory", "bind", prefix=inside) == (
        "8-15",
        "bind:1",
        {1},
        "",
    )


@contextlib.contextmanager
def second_socket_offline():
    files = [Path(f"/sys/devices/system/cpu/cpu{cpu}/online") for cpu in range(8, 16)]
    try:
        for online in files:
            online.write_text("0")
        yield
    finally:
        for online in files:
            online.write_text("1")


def test_an_offline_socket():
    with second_socket_offline():
        machine = topomap.load(opencl=False)
        assert (machine.gpus[1].numa_nodes, topomap.plan(machine)[1].fit) == ((1,), "remote")


def test_an_offline_cpu():
    (online := Path("/sys/devices/system/cpu/cpu9/online")).write_text("0")
    try:
        assert worker("--near", "gpu:1") == ("8,10-15", "default", {1}, "")
    finally:
        online.write_text("1")


def test_a_gpu_that_a_device_cgroup_withholds(tmp_path):
    # The guest has no NVIDIA driver, so its procfs is built. The denial is the kernel's own.
    for minor, address in enumerate(GPUS):
        (folder := tmp_path / "nvidia" / "gpus" / address).mkdir(parents=True)
        (folder / "information").write_text(f"Device Minor: \t {minor}\n")
        os.mknod(f"/dev/nvidia{minor}", 0o20666, os.makedev(195, minor))
    script = f"""set -e; mount --bind {tmp_path} /proc/driver
        mount -t cgroup -o devices none /mnt; mkdir /mnt/job
        echo 'c 195:0 rw' > /mnt/job/devices.deny; echo $$ > /mnt/job/cgroup.procs; exec "$@" """
    inside = ("unshare", "--mount", "sh", "-c", script, "sh")
    assert worker("--near", "cuda:0", prefix=inside) == ("8-15", "default", {1}, "")


def test_a_refused_memory_policy():
    refusing = (f"{os.environ['DRIVERS']}/no-mempolicy",)
    assert worker("--near", "gpu:1", prefix=refusing) == ("8-15", "default", {1}, "")
    *placed, warning = worker("--near", "gpu:1", "--memory", "bind", prefix=refusing)
    assert placed == ["8-15", "default", {1}] and warning.count("\n") == 1 and "SYS_NICE" in warning
    strict = shell(*refusing, TOPOMAP, "run", "--strict", "--memory", "bind", "true", check=False)
    assert strict.returncode == 125


def test_mpirun_with_its_default_binding():
    shell("hostname", "localhost")

    def ranks(count, *options):
        mpirun = ("mpirun.openmpi", "--allow-run-as-root", "--tag-output", "-n", count)
        result = shell(*mpirun, TOPOMAP, "run", *options, *PRINT_CPUS)
        return [line.partition(":")[2] for line in sorted(result.stdout.split())], result.stderr

    cpus, warnings = ranks(2)
    assert (
        cpus == ["0-1", "2-3"]
        and warnings.count("--bind-to none") == 2
        and "far from gpu:1" in warnings
    )
    assert ranks(2, "--rebind") == (["0-7", "8-15"], "")
    cpus, warnings = ranks(3)  # whole sockets, filled in turn
    assert cpus == ["0-7", "0-7", "8-15"] and warnings.count("far from") == 2


OPENS = """
import os, pyopencl, topomap
def where(device):
    return f"{topomap.locate(device).pci} {topomap.CpuSet(os.sched_getaffinity(0))}"
unedited = where(pyopencl.create_some_context(False).devices[0])
topomap.pin()
os.write(1, f"{unedited}, {where(topomap.cl_device())}\\n".encode())
"""


def test_each_rank_opens_the_opencl_device_beside_its_cores():
    """The test driver lists the GPUs in the reverse of PCI's order."""
    shell("hostname", "localhost")
    env = {"TEST_ICD": "khr=0:67:0:0;khr=0:35:0:0", "TOPOMAP_DRIVER_TIMEOUT": "300"}
    env["OCL_ICD_VENDORS"] = f"{os.environ['DRIVERS']}/libtesticd.so"
    mpirun = ("mpirun.openmpi", "--allow-run-as-root", "--bind-to", "none", "-n", 2)
    run = (TOPOMAP, "run", "--devices", "opencl:all", "--")
    lines = shell(*mpirun, *run, sys.executable, "-c", OPENS, env=env).stdout.splitlines()
    places = f"{GPUS[0]} 0-7", f"{GPUS[1]} 8-15"
    assert sorted(lines) == [f"{place}, {place}" for place in places]


def test_mpirun_with_map_closest():
    shell("hostname", "localhost")
    script = 'echo $TOPOMAP_DEVICE $(awk "/^Cpus_allowed_list/ {print \\$2}" /proc/self/status)'
    for binding in ((), ("--map-by", "ppr:2:socket", "--bind-to", "socket")):
        mpirun = ("mpirun.openmpi", "--allow-run-as-root", "-n", 4, *binding)
        result = shell(*mpirun, TOPOMAP, "run", "--map", "closest", "--strict", "sh", "-c", script)
        ranks = result.stdout.splitlines()
        assert len(ranks) == 4 and set(ranks) == {f"{GPUS[0]} 0-7", f"{GPUS[1]} 8-15"}


def test_openmp_has_one_thread_on_each_core():
    result = shell(TOPOMAP, "run", "--omp", "--per-gpu", f"{os.environ['DRIVERS']}/openmp")
    threads = sorted(map(CpuSet, re.findall(r"cpus=([0-9,-]+)", result.stderr)), key=min)
    assert threads == list(topomap.load(opencl=False).cores)


def test_memory_on_a_node_without_cpus():
    named = worker("--near", "gpu:1", "--memory", "bind", "--memory-nodes", "numa:2")
    assert named == ("8-15", "bind:2", {2}, "")
    assert worker("--near", "numa:2", "--memory", "bind")[:3] == ("0-7", "bind:2", {2})


SERVER = program("guest/server")


def test_follow():
    torch = {"PYTHONPATH": str(Path(__file__).parents[1] / "drivers")}
    for options, policy in (((), "default"), (("--memory", "bind"), "bind:{}")):
        result = shell(
            TOPOMAP, "run", "--follow", *options, sys.executable, "-c", SERVER, env=torch
        )
        workers = [json.loads(line) for line in result.stdout.splitlines()]
        assert [(str(CpuSet(cpus)), *largest_mapping(maps)) for _, cpus, maps in workers] == [
            ("8-15", policy.format(1), {1}),
            ("0-7", policy.format(0), {0}),
        ]


def test_sample_finds_a_quota(cli):
    spin = ("sh", "-c", "echo; while :; do :; done")
    with cgroup(cpu_max="2000 20000") as limit, subprocess.Popen([*limit, *spin], stdout=-1) as job:
        job.stdout.readline()
        sampled = cli("ps", job.pid, "--device", "machine", "--sample", 3, "--check")
        plain = cli("ps", job.pid, "--device", "machine", "--check")
        job.kill()
    assert sampled["processes"][0]["throttled"] > 0.5
    assert [finding["code"] for finding in sampled["findings"]] == ["quota"]
    assert (sampled["status"], plain["status"]) == (1, 1)


def test_twenty_jobs_pick_at_once(tmp_path):
    """Over a built /sys. Each job marks its GPUs and cores with locks of its own."""
    root = build(gpus=8, cores_per_node=4, vendor="amd", opencl=False).write(tmp_path / "root")
    (marks := Path("/run/marks")).mkdir()
    marks.chmod(0o777)
    job = """cd /run/marks; umask 0; n=10
        cpus=$(awk '/^Cpus_allowed:/ {print $2}' /proc/self/status)
        names=${ROCR_VISIBLE_DEVICES/,/ }
        for cpu in {0..15}; do ((0x$cpus >> cpu & 1)) && names+=" cpu$cpu"; done
        for name in $names; do eval "exec $n>>$name"; flock -n $((n++)) || echo twice $name; done
        [ $0 = killed ] && { exec 1>&-; for ((; n > 10; n--)); do eval "exec $((n - 1))>&-"; done
            kill -9 $PPID; sleep 600; }
        sleep 1; echo done"""
    starter = f"""
import os, sys
from topomap.cli.main import main
main(["run", "--dry-run", "--pick", "1"]); sys.stdout.flush()
import topomap.launch.claims, topomap.launch.supervisor, pwd
for n in range(20):
    if not os.fork():
        os.setuid(65534 * (n % 2))
        name = "killed" if n % 5 == 0 else "kept"
        pick = ["--pick", str(1 + n % 3 // 2), "--wait", "--"]
        os._exit(main(["run", *pick, "bash", "-c", {job!r}, name]))
print(sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(20)))"""
    mounts = f"""mount --bind {root}/sys /sys; cp -r {root}/dev/dri {root}/dev/kfd /dev
        chmod -R a+rwX /dev/dri /dev/kfd; cd /; exec "$@" """
    result = shell(
        "unshare", "-m", "sh", "-ec", mounts, "sh", sys.executable, "-c", starter, timeout=900
    )
    shell("rm", "-r", "/dev/dri", "/dev/kfd")
    assert "twice" not in result.stdout and result.stdout.count("done") == 16
    assert result.stdout.splitlines()[-1] == str([-9] * 4 + [0] * 16)
    assert len(list(marks.iterdir())) == 8 + 16 and "waiting" in result.stderr


def test_a_claim_on_the_real_sysfs(cli):
    with warnings.catch_warnings(action="ignore"), topomap.claim(1):
        assert [d["held_by"] and d["held_by"]["pid"] for d in cli("devices")["devices"]] == [
            os.getpid(),
            None,
        ]


def test_ps_and_pin_with_migration(cli):
    hold = 'BEGIN { s = "x"; for (i = 0; i < 24; i++) s = s s; system("echo ready"); getline }'
    with subprocess.Popen(["taskset", "-c", "0-7", "awk", hold], stdin=-1, stdout=-1) as job:
        job.stdout.readline()
        before = cli("ps", job.pid, "--device", "gpu:1", "--check")
        assert (before["status"], before["processes"][0]["verdict"]) == (1, "remote")
        cli("pin", job.pid, "--near", "gpu:1")
        assert "far node" in cli("ps", job.pid, "--device", "gpu:1")["processes"][0]["notes"][0]
        cli("pin", job.pid, "--near", "gpu:1", "--migrate")
        after = cli("ps", job.pid, "--device", "gpu:1", "--check")
        assert (after["status"], after["processes"][0]["verdict"]) == (0, "local")
        assert after["processes"][0]["memory"]["1"] > 0.95
        assert largest_mapping(Path(f"/proc/{job.pid}/numa_maps").read_text())[1] == {1}


def test_two_recordings_are_alike_until_a_gpu_goes(cli, tmp_path):
    topomap.record(good := tmp_path / "good", topomap.load(opencl=False))
    with cgroup(cpuset_cpus="8-9", cpuset_mems="1") as prefix:
        shell(*prefix, TOPOMAP, "record", tmp_path / "confined", "--no-opencl")
    assert len(topomap.diff(good, tmp_path / "confined").groups) == 1
    assert "unexpected" not in str(cli("doctor", "--expect", good))
    Path(f"/sys/bus/pci/devices/{GPUS[1]}/remove").write_text("1")
    (difference,), judged = (
        topomap.diff(good).groups[1].differences,
        cli("doctor", "--expect", good),
    )
    Path("/sys/bus/pci/rescan").write_text("1")
    assert (difference[:3], judged["status"]) == ((f"{GPUS[1]} GPU", "present", "missing"), 1)


def test_watch():
    def expect(*wanted):
        left = set(wanted)
        while left:
            event = next(events)
            left.discard((event.action, str(event.pci or event.name), str(event.cpus)))

    with warnings.catch_warnings(action="error"):  # so the events are the kernel's
        events = topomap.watch(timeout=120, interval=600)
    Path(f"/sys/bus/pci/devices/{GPUS[1]}/remove").write_text("1")
    expect(("removed", GPUS[1], "8-15"))
    Path("/sys/bus/pci/rescan").write_text("1")
    expect(("added", GPUS[1], "8-15"))
    (online := Path("/sys/devices/system/cpu/cpu15/online")).write_text("0")
    expect(("removed", "cpu:15", "15"), ("changed", GPUS[1], "8-14"))
    online.write_text("1")
    expect(("added", "cpu:15", "15"), ("changed", GPUS[1], "8-15"))


def test_the_watch_command_sees_a_gpu_go_and_come_back_at_once():
    with subprocess.Popen(
        [TOPOMAP, "watch", "--json", "--timeout", "120"], stdout=-1, stderr=-1
    ) as watch:
        assert b"watching" in watch.stderr.readline()
        Path(f"/sys/bus/pci/devices/{GPUS[0]}/remove").write_text("1")
        Path("/sys/bus/pci/rescan").write_text("1")
        events = (json.loads(line) for line in watch.stdout)
        ours = (event["action"] for event in events if event["pci"] == GPUS[0])
        assert [next(ours), next(ours)] == ["removed", "added"]
        watch.terminate()


def nodes_in_proc(array):
    """The nodes of the mapping that holds an array, by the kernel's own account."""
    lines = Path("/proc/self/numa_maps").read_text().splitlines()
    line = [line for line in lines if int(line.split()[0], 16) <= array.ctypes.data][-1]
    return {int(node) for node in re.findall(r" N(\d+)=", line)}


def drop_caches():
    Path("/proc/sys/vm/drop_caches").write_text("1")  # A full node would send pages elsewhere.


@pytest.mark.filterwarnings("error")
def test_each_thread_has_its_own_mask_policy_and_array():
    both = threading.Barrier(2)

    def work(gpu):
        with topomap.pinned(gpu, thread=True, memory="bind"):
            array = topomap.host_array(4 << 20)
            both.wait()
            status = Path("/proc/thread-self/status").read_text()
            found = (
                re.search(r"Cpus_allowed_list:\s(.*)", status)[1],
                *topomap.current_binding()[2:],
            )
            both.wait()
        return *found, nodes_in_proc(array), topomap.current_binding().policy

    drop_caches()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, ["gpu:0", "gpu:1"])) == [
            ("0-7", "bind", (0,), {0}, None),
            ("8-15", "bind", (1,), {1}, None),
        ]


@pytest.mark.filterwarnings("error")
def test_arrays_are_made_on_a_node_and_moved_to_another():
    drop_caches()
    for near, node in (("gpu:1", 1), ("numa:2", 2), ("node:2", 2), ("cpu:0", 0)):
        array = topomap.host_array(6 << 20, near=near)
        assert (nodes_in_proc(array), topomap.memory_location(array)) == ({node}, {node: 6 << 20})
    array += 7
    for node in reversed(topomap.load(opencl=False).numa_nodes):
        assert topomap.move_memory(array, node) == {node.id: 6 << 20}
        assert nodes_in_proc(array) == {node.id} and array.min() == 7
    assert set(topomap.move_memory(array, "numa:1-2")) == nodes_in_proc(array) == {1, 2}


def test_pages_that_cannot_be_moved_are_counted():
    array, (reader, writer) = topomap.host_array(6 << 20, near="numa:0"), os.pipe()
    # A pipe that has been given a page holds it, as a driver does.
    vector = (ctypes.c_size_t * 2)(array.ctypes.data + (3 << 20), mmap.PAGESIZE)
    assert ctypes.CDLL(None).vmsplice(writer, vector, 1, 0) == mmap.PAGESIZE
    with pytest.warns(topomap.TopomapWarning, match="bytes are on node 0, and not on 1: a driver"):
        found = topomap.move_memory(array, "gpu:1")
    assert 0 < found[0] <= 2 << 20 and found[0] + found[1] == 6 << 20
    os.close(reader), os.close(writer)


HOST_ARRAY = program("guest/host_array")


@pytest.mark.parametrize("state", [contextlib.nullcontext, second_socket_offline])
def test_a_workspaces_array_is_on_the_devices_node(state):
    drop_caches()
    with state():
        near, bare, said, cpus = python(HOST_ARRAY)
    assert (near, bare, cpus) == (True, True, list(range(8))) and "bytes" not in said


def test_so_it_is_by_first_touch_where_the_kernels_calls_are_refused():
    drop_caches()
    docker = Path(os.environ["DRIVERS"], "no-mempolicy")
    near, bare, said, cpus = json.loads(shell(docker, sys.executable, "-c", HOST_ARRAY).stdout)
    assert (near, bare, cpus) == (True, False, list(range(8)))
    assert said.count("first touch") == 2 and "cannot reach node 2" in said
