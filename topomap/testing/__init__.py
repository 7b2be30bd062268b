"""Test placement code against any machine, on a laptop.

`build` makes a machine from a short description. The pytest fixtures `topomap_machine` and
`topomap_bindings` are available wherever topomap is installed.

>>> import topomap
>>> from topomap.testing import build, stand_in
>>> with stand_in(build(gpus=2)):
...     topomap.pin("gpu:1").cpus
CpuSet('16-31,48-63')
"""

from topomap.testing.builder import BuiltMachine, build
from topomap.testing.standin import stand_in

__all__ = ["BuiltMachine", "build", "stand_in"]
