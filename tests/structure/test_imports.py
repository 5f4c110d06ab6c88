"""What may import what. Imports inside functions and under TYPE_CHECKING count too."""

import ast
from collections import Counter, defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "warmslot"
CORE = 1
LAYERS = {"kernels": 0, "actors": 2, "api": 3} | dict.fromkeys(
    ["__main__", "cli", "serve", "doctor", "flags", "bench", "batch", "client"], 4
)
LOWEST_LAYER_OF_LIBRARY = {"ray": LAYERS["actors"], "aiohttp": LAYERS["api"]}
MAX_FOLDER_MODULES = 20


def modules_of(package):
    """Returns each module's file by its name. The package's own __init__ only gathers the public API."""
    files = [path for part in package.iterdir() for path in ([part] if part.suffix == ".py" else part.rglob("*.py"))]
    names = (".".join(path.relative_to(package.parent).with_suffix("").parts) for path in files)
    found = {name.removesuffix(".__init__"): path for name, path in zip(names, files, strict=True)}
    return {name: path for name, path in found.items() if name != package.name}


def imports_of(package):
    modules, imports = modules_of(package), {}
    for module, path in modules.items():
        imports[module] = found = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                found |= {name if name in modules else node.module for name in names}
    return imports


def cycle_in(imports, depth=None):
    """Returns a cycle among the modules or, given a depth, among the packages that hold them. Otherwise None."""
    graph = defaultdict(set)
    for module, imported in imports.items():
        own, *others = (".".join(name.split(".")[:depth]) for name in (module, *imported & imports.keys()))
        graph[own] |= set(others) - {own}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def layer_of(module):
    package, _, rest = module.partition(".")
    if package == "warmslot":
        return LAYERS.get(rest.partition(".")[0], CORE)
    assert package not in ("api", "actors", "kernels", "tests", "benchmarks"), f"{module} is not under warmslot"
    return LOWEST_LAYER_OF_LIBRARY.get(package, 0)


@pytest.fixture(scope="module")
def imports():
    return imports_of(PACKAGE)


def test_imports_point_one_way(imports):
    assert set(map(layer_of, imports)) == {0, 1, 2, 3, 4}
    assert [(each, other) for each in imports for other in imports[each] if layer_of(other) > layer_of(each)] == []


def test_no_modules_import_each_other(imports):
    assert cycle_in(imports) is None


def test_no_packages_import_each_other(imports):
    assert cycle_in(imports, depth=2) is None


@pytest.mark.parametrize(
    "back", ["def f():\n    from top.a import first", "if TYPE_CHECKING:\n    from top.a.first import Name"]
)
def test_a_hidden_cycle_is_seen(tmp_path, back):
    sources = {"a/first.py": "", "a/second.py": "import top.b.only", "b/only.py": back}
    for name, source in sources.items():
        (tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "top" / name).write_text(source)
    assert cycle_in(imports_of(tmp_path / "top")) is None
    assert set(cycle_in(imports_of(tmp_path / "top"), depth=2)) == {"top.a", "top.b"}
    (tmp_path / "top/a/first.py").write_text(sources["a/second.py"])
    assert set(cycle_in(imports_of(tmp_path / "top"))) == {"top.a.first", "top.b.only"}


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in modules_of(PACKAGE).values() if path.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > MAX_FOLDER_MODULES} == {}
