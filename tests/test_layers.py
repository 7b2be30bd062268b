"""Imports run one way."""

import ast
import graphlib

from tests.helpers import ROOT

LAYERS = "model sysfs vendors probe formats discovery placement network environ"
LAYERS += " decision exports"
LAYERS += " binding launch compute processes trials health views cli testing"


def imports(path):
    """The modules of ours that a file imports, and whether only type checkers see each."""
    tree = ast.parse(path.read_text())
    guards = [n for n in tree.body if isinstance(n, ast.If) and "TYPE_CHECKING" in ast.dump(n.test)]
    typing_only = {node for guard in guards for node in ast.walk(guard)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from ((name, node in typing_only) for name in names if name.startswith("topomap."))


def test_a_folder_imports_only_from_those_before_it_and_nothing_is_circular():
    layers, needs = LAYERS.split(), {}
    for path in ROOT.glob("topomap/*/**/*.py"):
        own = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for name, typing_only in imports(path):
            if name != "topomap.__version__" and not typing_only:
                assert layers.index(name.split(".")[1]) <= layers.index(own.split(".")[1]), (
                    own,
                    name,
                )
            if not typing_only:
                needs.setdefault(own, set()).add(name)
    assert len(needs) > 50
    graphlib.TopologicalSorter(needs).prepare()
