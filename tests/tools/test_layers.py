"""Imports go only downwards, as docs/contributing.md says."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# From the bottom. Each part of fastctc may import its own layer and those before it.
LAYERS = [
    ["_torch", "_sources"],
    ["_primitives"],
    ["backends", "kernels", "_verify", "_cpu", "_cuda"],
    ["_core"],
    ["_linear"],
    ["_ops"],
]


def modules_of(folder, package):
    for path in sorted((ROOT / folder).rglob("*.py")):
        parts = path.relative_to(ROOT / folder).with_suffix("").parts
        yield ".".join([package, *parts]).removesuffix(".__init__"), path


MODULES = dict([*modules_of("fastctc", "fastctc"), *modules_of("kernels", "fastctc.kernels")])


def imports(path):
    """`from a import b` gives "a.b" if that is a module of ours, and otherwise "a"."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in MODULES or node.module == "fastctc" else node.module


def part_of(module):
    package, _, rest = module.partition(".")
    return rest.partition(".")[0] if package == "fastctc" else None


@pytest.mark.parametrize("height", range(len(LAYERS)), ids=lambda height: LAYERS[height][0])
def test_a_layer_knows_no_caller(height):
    allowed = {None, "__version__", *(part for layer in LAYERS[: height + 1] for part in layer)}
    members = [name for name in MODULES if part_of(name) in LAYERS[height]]
    assert members
    upwards = {
        (name, imported)
        for name in members
        for imported in imports(MODULES[name])
        if part_of(imported) not in allowed
    }
    assert not upwards


@pytest.mark.parametrize("part", ["_torch", "_primitives", "_core", "_linear", "_ops"])
def test_the_base_has_no_cycle_even_inside_functions(part):
    graph = {name: set(imports(path)) for name, path in MODULES.items() if part_of(name) == part}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(graph)


@pytest.mark.parametrize("folder", ["fastctc", "kernels", "devtools", "benchmarks", "gpu_check"])
def test_nothing_imports_from_the_tests(folder):
    of_tests = {"tests", *(path.stem for path in (ROOT / "tests/support").glob("*.py"))}
    imported = {
        module.partition(".")[0]
        for _, path in modules_of(folder, folder)
        for module in imports(path)
    }
    assert "torch" in imported
    assert not imported & of_tests
