import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("configs", "deploy", "kernels", "router", "workers")


def package_of(path):
    return ".".join(["prefixserve", *path.relative_to(ROOT).parent.parts])


def module_of(path):
    return package_of(path) if path.stem == "__init__" else f"{package_of(path)}.{path.stem}"


def imported_by(path, modules):
    """Yield the modules that a file imports anywhere, also in functions and for type checkers."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package_of(path))
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                yield submodule if submodule in modules else source


def test_no_modules_import_each_other_in_a_circle():
    paths = {module_of(path): path for name in FOLDERS for path in (ROOT / name).rglob("*.py")}
    graph = {module: set(imported_by(path, paths)) for module, path in paths.items()}
    order = list(TopologicalSorter(graph).static_order())  # A circle raises, and is named.
    assert order.index("prefixserve.workers.engine.step") < order.index("prefixserve.deploy.app")
