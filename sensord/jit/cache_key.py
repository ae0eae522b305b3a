"""The cache key of a module's kernels. numba's own key covers one file, so it would miss a changed callee."""

import hashlib
import os
import re
from functools import cache
from pathlib import Path

SOURCE_ROOT = Path(__file__).parents[2]
# Unanchored, so they also match `lazy` and indented imports. The linter forbids relative imports.
_FROM_IMPORT = re.compile(r"from (sensord[\w.]*) import (\([^)]*\)|.*)")
_MODULE_IMPORT = re.compile(r"import (sensord[\w.]*)")
_WITHOUT_MACHINE_CODE = {"sensord.jit.interpreter", "sensord.log"}


@cache
def _find_source(module: str, root: Path) -> str:
    """Return the path of the source file of `module`; empty if there is none. pathlib would take twice as long."""
    path = f"{root}/{module.replace('.', '/')}"
    return next(filter(os.path.isfile, (f"{path}.py", f"{path}/__init__.py")), "")


@cache
def _scan_module(module: str, root: Path) -> tuple[bytes, set[str]]:
    """Return the digest of the source of `module`, and the modules that it imports names from."""
    path = _find_source(module, root)
    source = Path(path).read_bytes() if path else b""
    text = source.decode()
    imports = set(_MODULE_IMPORT.findall(text))
    for parent, names in _FROM_IMPORT.findall(text):
        is_package = _find_source(parent, root).endswith("__init__.py")
        for name in re.findall(r"(\w+)(?: as \w+)?", re.sub(r"#.*", "", names)) if is_package else [""]:
            is_submodule = is_package and _find_source(f"{parent}.{name}", root)
            imports.add(f"{parent}.{name}" if is_submodule else parent)
    if module == "sensord":  # it imports the whole public API, which the import contract denies to kernels
        imports.clear()
    return hashlib.sha256(source).digest(), imports - _WITHOUT_MACHINE_CODE


@cache
def compute_cache_key(module: str, root: Path = SOURCE_ROOT) -> str:
    """Return 16 hex digits that change with `module` and with every sensord module that it transitively imports."""
    visited, pending = {module}, [module]
    while pending:
        unvisited = _scan_module(pending.pop(), root)[1] - visited
        visited |= unvisited
        pending += unvisited
    return hashlib.sha256(b"".join(_scan_module(name, root)[0] for name in sorted(visited))).hexdigest()[:16]
