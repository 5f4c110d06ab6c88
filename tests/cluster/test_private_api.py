"""Ray's private API is used only in actors/ray_host, so that an upgrade of Ray has one folder to check."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HOST = ROOT / "actors/ray_host"
RAYS_NAMES = re.compile(r"\bRAY_[A-Za-z]|__ray_|\b_ray_|\b_raylet\b|\bray\._|_ZN\d+ray|timerfd")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    """Yields Ray's variables and internals, private names reached from its imports, and options with an underscore."""
    nodes, from_ray = list(ast.walk(ast.parse(source))), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
            if next(filter(None, path)) == "ray":
                from_ray.add((alias.asname or alias.name).partition(".")[0])
                yield from filter(is_private, path)
    prose = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner = re.match(r"\w*", ast.unparse(node))[0]
            if RAYS_NAMES.search(node.attr) or (is_private(node.attr) and owner in from_ray):
                yield node.attr
        elif isinstance(node, ast.keyword) and from_ray and is_private(node.arg or ""):
            yield node.arg
        elif isinstance(node, ast.Constant) and node not in prose and RAYS_NAMES.search(str(node.value)):
            yield node.value


def test_only_ray_host_uses_rays_private_api():
    paths = [path for folder in ("actors", "api", "kernels", "warmslot") for path in (ROOT / folder).rglob("*.py")]
    uses = {path.resolve(): found for path in paths if (found := list(private_uses(path.read_bytes())))}
    assert HOST / "head.py" in uses
    assert {path: found for path, found in uses.items() if path.parent != HOST} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.worker",
        "from ray import _raylet",
        "from ray.autoscaler._private import util",
        "import ray as r; r.util._x",
        "from ray.util import state; state.get()._client",
        "import ray; actor.options(_generator_backpressure_num_objects=1)",
        "actor.__ray_call__.remote(f)",
        "actor._ray_actor_id",
        "os.environ['RAY_health_check_period_ms']",
        "library._ZN3ray6RayLog",
    ],
)
def test_each_kind_of_private_use_is_found(source):
    assert list(private_uses(source))
