"""pytest fixtures. pytest finds them through an entry point."""

import contextlib
import os
from collections.abc import Callable, Iterator

import pytest

from topomap.discovery.load import load
from topomap.discovery.machine import Machine
from topomap.placement.values import Placement
from topomap.testing.builder import BuiltMachine
from topomap.testing.standin import stand_in

Choice = Machine | BuiltMachine | str | os.PathLike[str]


@pytest.fixture
def topomap_bindings() -> list[Placement]:
    """Return the list of the placements that would have been applied under `topomap_machine`.

    For example:

        def test_worker(topomap_machine, topomap_bindings):
            topomap_machine(build(gpus=2))
            topomap.pin("gpu:1")
            assert topomap_bindings[-1].devices == ("gpu:1",)
    """
    return []


@pytest.fixture
def topomap_machine(topomap_bindings: list[Placement]) -> Iterator[Callable[[Choice], Machine]]:
    """Give a function that makes another machine stand in for this one, until the test ends.

    The function takes a built machine, a loaded one or a path. It returns the machine that
    `topomap.load()` then gives.

        def test_gpus(topomap_machine):
            topomap_machine(build(gpus=8))
            assert len(topomap.load().gpus) == 8
    """
    with contextlib.ExitStack() as stack:

        def use(machine: Choice) -> Machine:
            stack.enter_context(stand_in(machine, topomap_bindings))
            return load()

        yield use
