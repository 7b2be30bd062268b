"""`claim` holds a GPU for its block, and refuses under `strict` once a GPU is open."""

import os
import time
import warnings

import topomap
from tests.programs.starts.claims import holders

with warnings.catch_warnings(record=True) as said, topomap.claim(1) as outer:
    assert (os.sched_getaffinity(0), os.environ["ROCR_VISIBLE_DEVICES"]) == ({0}, "0")
    assert holders() == [os.getpid(), None] and "may be in use" in str(said[0].message)
    if not (child := os.fork()):
        time.sleep(60)
assert holders() == [None, None] and os.sched_getaffinity(0) == {0, 1}
assert "ROCR_VISIBLE_DEVICES" not in os.environ
os.kill(child, 9)
opened = open("/dev/dri/renderD129")
try:
    topomap.claim(2, strict=True).__enter__()
except topomap.BindError as error:
    assert "claim first" in str(error) and holders() == [None, None]
else:
    raise AssertionError("the claim was granted")
