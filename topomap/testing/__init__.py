"""Test placement code against any machine, on a laptop.

`build` makes a machine from a short description. The pytest fixtures `topomap_machine` and
`topomap_bindings` are available wherever topomap is installed.
"""

from topomap.testing.builder import BuiltMachine, build
from topomap.testing.standin import stand_in

__all__ = ["BuiltMachine", "build", "stand_in"]
