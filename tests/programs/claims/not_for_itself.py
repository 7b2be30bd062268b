"""A job does not wait for a GPU that it holds itself."""

import os

import topomap
from tests.programs.starts.claims import TOPOMAP, start

job = start("2", command=[TOPOMAP, "run", "--pick", "1", "--wait", "--", "true"])
assert job.wait() == 125 and "this very job" in job.stderr.read()
with topomap.claim(1):
    try:
        topomap.claim(1).__enter__()
    except topomap.PlanError as error:
        assert "has a claim open" in str(error)
    else:
        raise AssertionError("the claim was granted")
os.sched_setaffinity(0, {1})
job = start("1", "--rebind", command=["grep", "Cpus_allowed_list", "/proc/self/status"])
assert job.stdout.read().split()[1] == "0"
