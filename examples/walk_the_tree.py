"""Says where each GPU hangs, and where it meets the next. It takes a recording, or this machine."""

import itertools
import sys

import networkx

import topomap

machine = topomap.load(*sys.argv[1:2])
tree = machine.tree

for gpu in machine.gpus:
    path = networkx.shortest_path(tree, "machine", gpu.name)
    print(" > ".join(name for name in path if tree.nodes[name]["kind"] != "bridge"))

for a, b in itertools.pairwise(gpu.name for gpu in machine.gpus):
    meeting = networkx.lowest_common_ancestor(tree, a, b)
    print(f"{a} and {b} meet at {meeting} ({tree.nodes[meeting]['kind']})")

caches = (name for name in networkx.ancestors(tree, f"cpu:{machine.cpus.first}") if name[0] == "l")
for name in sorted(caches):
    print(f"The first CPU's {name} has {tree.nodes[name].get('size_bytes', 'unknown')} bytes")
