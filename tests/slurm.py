"""A real Slurm of one node, on loopback."""

import contextlib
import getpass
import os
import socket
import subprocess

from tests.helpers import shell, wait_until
from topomap.exports import export
from topomap.testing import build


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def one_node_slurm(tmp_path, two_cores, *more):
    """Its gres.conf is ours, for a GPU whose file is /dev/null."""
    sockets = len(two_cores.packages)
    shape = {"packages": sockets, "cores_per_node": len(two_cores.cores) // sockets}
    built = build(**shape, threads_per_core=len(two_cores.cores[0]), gpus=1)
    gres = export("gres", built.load())[0] + "\n"
    (tmp_path / "gres.conf").write_text(gres.replace("nvidia0", "null"))
    hardware = shell("slurmd", "-C").stdout.splitlines()[0].split(" ", 1)[1]
    settings = f"""
        ClusterName=test SlurmctldHost=localhost(127.0.0.1) AuthType=auth/none CredType=cred/none
        SlurmctldPort={free_port()} SlurmdPort={free_port()} MpiDefault=none GresTypes=gpu
        CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
        SlurmUser={getpass.getuser()} SlurmdUser={getpass.getuser()}
        StateSaveLocation={tmp_path} SlurmdSpoolDir={tmp_path}
        SlurmctldPidFile={tmp_path}/c.pid SlurmdPidFile={tmp_path}/d.pid
        SlurmctldLogFile={tmp_path}/c.log SlurmdLogFile={tmp_path}/d.log
        ProctrackType=proctrack/pgid TaskPlugin=task/affinity SelectType=select/cons_tres
    """.split()
    settings.append(f"NodeName=localhost NodeAddr=127.0.0.1 {hardware} Gres=gpu:1")
    settings.append("PartitionName=all Nodes=ALL Default=YES State=UP")
    (tmp_path / "slurm.conf").write_text("\n".join((*settings, *more)) + "\n")
    os.environ["SLURM_CONF"] = str(tmp_path / "slurm.conf")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    daemons = [
        subprocess.Popen(c.split(), **quiet) for c in ("slurmctld -D", "slurmd -D -N localhost")
    ]
    try:
        wait_until(lambda: "idle" in shell("sinfo", "-h", "-o", "%T", check=False).stdout)
        yield
    finally:
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()
