"""Only `torch_private/` uses torch's private API.

Ruff finds private attributes and unstable modules, and import-linter finds `functorch`. These
tests find the rest: import-linter sees all of torch as one module, and ruff reads no strings.
"""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "torchfuse"
#: The keys of a node's metadata that the specification of torch.export's IR documents.
PUBLIC_KEYS = ("val", "stack_trace")


def is_private(name):
    return any(part.startswith("_") and not part.startswith("__") for part in name.split("."))


def is_leak(node):
    match node:
        case ast.Import(names):
            return any(n.name.startswith("torch.") and is_private(n.name) for n in names)
        case ast.ImportFrom(str(module), names) if module.partition(".")[0] == "torch":
            return any(is_private(f"{module}.{each.name}") for each in names)
        case (
            ast.Subscript(ast.Attribute(_, "meta"), key)
            | ast.Call(ast.Attribute(ast.Attribute(_, "meta"), "get" | "pop"), [key, *_])
            | ast.Compare(key, [ast.In() | ast.NotIn()], [ast.Attribute(_, "meta")])
        ):
            return getattr(key, "value", None) not in PUBLIC_KEYS
        case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(name), *_]):
            return is_private(name) and ast.unparse(owner) != "self"
        case ast.Attribute(ast.Attribute(_, "node"), "expr" | "hint"):
            return True
        case ast.Attribute(_, "fake_mode" | "shape_env"):
            return True
    return False


def leaks_in(source):
    return [ast.unparse(node) for node in ast.walk(ast.parse(source)) if is_leak(node)]


def test_only_one_package_uses_private_api():
    leaks = {path: found for path in PACKAGE.rglob("*.py") if (found := leaks_in(path.read_text()))}
    assert {path.parent for path in leaks} == {PACKAGE / "torch_private"}, leaks


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._ops import OpOverload",
        "from torch.utils import _pytree as pytree",
        "node.meta['partitioner_tag']",
        "node.meta.get('desc')",
        "'custom' in node.meta",
        "getattr(tensor, '_base', None)",
        "size.node.expr",
        "tensor.fake_mode",
    ],
)
def test_each_kind_of_leak_is_found(source):
    assert leaks_in(source) == [source]
