"""Only `sensord.jit` imports the compiler, and every import has a form that the cache key detects."""

import ast

from tests.conftest import ROOT


def find_imports():
    for path in (ROOT / "sensord").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path, "." * node.level + (node.module or "")


def test_only_jit_package_imports_numba_or_llvmlite():
    directories = {path.parent for path, module in find_imports() if module.split(".")[0] in ("numba", "llvmlite")}
    assert directories == {ROOT / "sensord/jit"}


def test_no_import_is_relative():
    assert [path for path, module in find_imports() if module.startswith(".")] == []
