"""Processes that are only decisions, applied by an applier that records."""

import os
from unittest import mock

import topomap
from tests.deciding import decided
from topomap.binding.commit import Commit
from topomap.environ.ownership import Environment
from topomap.testing import build, stand_in

SERVER = build(threads_per_core=1, gpus=8, opencl=False)
RUN = {"before_start": True}


class Program:
    """A process after its binding: its variables, for itself or for a child to start from."""

    def __init__(self, machine, env=None, pid=None):
        self.machine, self.env, self.pid = machine, env or dict(machine.env), pid or os.getpid()

    def child(self, **variables):
        return Program(self.machine, self.env | variables, self.pid + 1)

    def rank(self, rank, size):
        return self.child(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))

    def task(self, rank, size):
        """A rank of Cray's PALS, which gets cores of its own."""
        return self.child(PALS_LOCAL_RANKID=str(rank), PALS_LOCAL_SIZE=str(size))

    def decide(self, observed=None, **request):
        machine = topomap.Machine(self.machine.source._replace(env=self.env))
        return decided(machine, {"pid": self.pid} | (observed or {}), **request)

    def bind(self, observed=None, **request):
        (binding,), self.warnings, *_ = self.decide(observed, **request)
        return self.started(binding)

    def started(self, binding):
        with mock.patch.dict(os.environ, self.env, clear=True), stand_in(self.machine):
            os.environ.update(self.env)
            self.placement = Commit(binding).keep().placement
            self.env, self.binding = dict(os.environ), binding
        self.cpus = str(self.placement.cpus)
        return self


def shell(**env):
    """Return a process on SERVER that nothing has bound."""
    return Program(SERVER.load(env=env))


# What rank 5 of 8 gets: the cores of its node, less the home cores of the GPUs beside it.
# Its slice is 20-23.
SHARED_5 = "16-18,20-26,28-30"


class Followed(Program):
    def __init__(self, parent, observed=None, **request):
        super().__init__(parent.machine, parent.env)
        self.bind(observed, follow=True, before_start=True, **request)

    def selects(self, *gpus, process=None, **observed):
        """By default, in a worker that multiprocessing started."""
        process, observed = process or self.child(), {"by_multiprocessing": True} | observed
        job, near = Environment(self.env).job, [f"gpu:{gpu}" for gpu in gpus]
        return process.bind(observed, role="follower", job=job, near=near)
