"""Applies a decision to this process."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from topomap.binding import affinity
from topomap.binding.memory import policy_restorer, set_memory_policy
from topomap.binding.observe import openmp_libraries
from topomap.decision.launchers import launcher_variables
from topomap.decision.request import Binding, Decision
from topomap.decision.state import State, state_variables
from topomap.discovery.machine import Machine
from topomap.discovery.source import current_cpus
from topomap.model.errors import BindError, Notice, Notices
from topomap.placement.values import Placement
from topomap.vendors import visibility


class Applier:
    """Changes the process. `topomap.testing` has one that only records."""

    def check(self, machine: Machine) -> None:
        if not machine.is_live:
            raise BindError("cannot bind to a machine that is not this one")
        if sys.platform != "linux":
            raise BindError(f"binding needs Linux, and this is {sys.platform}")

    def bind(self, placement: Placement, notices: Notices) -> Placement:
        """Returns the placement as the kernel has it."""
        cpus = placement.cpus
        try:
            actual = affinity.bind_process(os.getpid(), cpus)
        except OSError as error:
            notices.add("bind-failed", f"could not bind to CPUs {cpus}: {error.strerror}")
            return placement._replace(applied=False)
        if actual != cpus:
            notices.add("bind-narrowed", f"asked for CPUs {cpus}, but the kernel gave {actual}")
        return placement._replace(cpus=actual, applied=True)

    def set_policy(self, policy: str, placement: Placement, notices: Notices) -> bool:
        try:
            set_memory_policy(policy, placement.memory_nodes)
        except BindError as error:
            notices.add("memory-policy", str(error))
            return False
        return True

    def export(self, changes: Mapping[str, str | None]) -> None:
        change_environment(changes)

    def save_masks(self) -> Callable[[], None]:
        """A function that puts every thread's present mask back."""
        return partial(affinity.restore_masks, affinity.thread_masks(os.getpid()), current_cpus())

    def save_policy(self) -> Callable[[], None]:
        return policy_restorer()


APPLIER = Applier()


def apply(binding: Binding, applier: Applier) -> tuple[Placement, Notices]:
    """Bind this process and export its variables."""
    placement, notices = binding.placement, Notices()
    if binding.binds:
        placement = applier.bind(placement, notices)
    if binding.memory:
        applier.set_policy(binding.memory, placement, notices)
    places = binding.variables.get("OMP_PLACES")
    if places and places != os.environ.get("OMP_PLACES") and openmp_libraries():
        message = "OpenMP has loaded, and read its variables, so its threads get no cores of their"
        notices.add("omp-unset", f"{message} own; pin before that, or use `topomap run --omp`")
    applier.export(binding.variables)
    launcher, holders = launcher_variables(os.environ), binding.enclosing
    if binding.holder and placement.applied:
        holders = (binding.holder._replace(cpus=placement.cpus, launcher=launcher), *holders)
    worker = launcher | visibility(os.environ)
    state = State(placement, worker, os.getpid(), holders, binding.exported)
    applier.export(state_variables(state, binding.found))
    return placement, notices


def try_policy(decision: Decision, applier: Applier) -> Decision:
    """Try the workers' memory policy here, so that a refusal is one warning and not one each."""
    first, warnings = decision.bindings[0], Notices(decision.warnings)
    if not first.memory:
        return decision
    restore = applier.save_policy()
    accepted = applier.set_policy(first.memory, first.placement, warnings)
    restore()
    if accepted:
        return decision
    return Decision([binding._replace(memory=None) for binding in decision.bindings], warnings)


def change_environment(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def raise_warnings(notices: Iterable[Notice]) -> None:
    """What `strict` means: a warning is an error, unless it is only advice."""
    if messages := [notice.message for notice in Notices(notices).faults]:
        raise BindError("; ".join(messages))
