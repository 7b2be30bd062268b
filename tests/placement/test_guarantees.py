"""Seeded property tests over generated machines, masks and worker counts."""

import random

import pytest

import topomap
from tests.helpers import assert_disjoint
from tests.placement.guarantees import check_guarantees
from tests.placement.machines import generate


@pytest.mark.parametrize("seed", range(200))
def test_the_guarantees(seed):
    rng = random.Random(seed)
    machine = generate(rng)
    for workers in (None, rng.randint(1, 8), rng.randint(1, 2 * len(machine.allowed_cpus))):
        check_guarantees(topomap.plan(machine, workers))


@pytest.mark.parametrize("seed", range(100))
def test_a_count_of_cores_is_met_exactly_or_refused(seed):
    rng = random.Random(seed)
    machine, workers, each = generate(rng), rng.randint(1, 4), rng.randint(1, 5)
    if workers * each > sum(bool(core & machine.allowed_cpus) for core in machine.cores):
        with pytest.raises(topomap.PlanError):
            topomap.plan(machine, workers, cores_per_worker=each, isolated=True)
        return
    plan = topomap.plan(machine, workers, cores_per_worker=each, isolated=True)
    assert_disjoint([worker.cpus for worker in plan], workers)
    assert {sum(bool(core & w.cpus) for core in machine.cores) for w in plan} == {each}
