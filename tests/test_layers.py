"""Imports point one way, as docs/architecture.md lists the packages. Those inside functions count too."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import advdim

SOURCE = Path(advdim.__file__).parents[1]
LAYERS = {
    "advdim": "cli workflows report jobs runs analysis training smoothing attacks loading models data "
    "plots upgrade settings bounds",
    "advdim.attacks": "strategy algorithms judging speedups diagnostics engine constraints",
}
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.glob("advdim/**/*.py")
}


def imported_by(path):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for_types = [
        node for node in tree.body if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test)
    ]
    tree.body = [node for node in tree.body if node not in for_types]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in FILES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {module: set(imported_by(path)) for module, path in FILES.items()}


def test_no_module_imports_itself_through_others():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(FILES)


@pytest.mark.parametrize("package", LAYERS)
def test_no_package_imports_one_above_it(package):
    layers = [f"{package}.{name}." for name in LAYERS[package].split()]
    depth = {
        module: place
        for module in FILES
        for place, name in enumerate(layers)
        if f"{module}.".startswith(name)
    }
    edges = [(module, other) for module in depth for other in IMPORTS[module] if other in depth]
    assert edges and not [edge for edge in edges if depth[edge[1]] < depth[edge[0]]]
