"""Imports run one way. Late imports count, and so do those that only type checkers see."""

import ast
import graphlib

from tests.helpers import ROOT

LAYERS = [
    *("model", "sysfs", "vendors", "probe", "formats", "discovery"),
    *("placement", "network", "environ", "decision", "exports"),
    *("binding", "launch", "compute", "processes", "trials", "health"),
    *("views", "cli", "testing"),
]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported_names(path):
    """Yield every dotted name that a file imports, wherever the import stands."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_by_module():
    """Return, for each module in a folder of the package, the other such modules it imports."""
    paths = {module_name(path): path for path in ROOT.glob("topomap/*/**/*.py")}
    assert len(paths) > 50
    return {
        module: {name for name in imported_names(path) if name in paths and name != module}
        for module, path in paths.items()
    }


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_a_folder_imports_only_from_those_before_it():
    upward = [
        (module, imported)
        for module, imports in imports_by_module().items()
        for imported in sorted(imports)
        if layer(imported) > layer(module)
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    graphlib.TopologicalSorter(imports_by_module()).prepare()
