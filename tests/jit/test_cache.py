"""The kernel cache: its key, pruning and recovery from corruption. Also the memory ordering of the capture ring."""

import os
import subprocess
import sys
import time

import numba
import numpy as np
import pytest

from sensord.capture.live import ring
from sensord.jit.cache_directory import prune_cache
from sensord.jit.cache_key import compute_cache_key

PROGRAM = """
from sensord import jit

@jit.kernel
def add_one(value):
    return value + 1

print(add_one(41), jit.has_compiled())
"""


def flip_middle_byte(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 0xFF]) + content[middle + 1 :]


@pytest.mark.parametrize(
    ("suffix", "corrupt"),
    [("nbi", lambda content: b""), ("nbc", lambda content: bytes(len(content))), ("nbc", flip_middle_byte)],
    ids=["empty index", "zeroed data", "flipped byte"],
)
def test_a_corrupt_cache_file_is_recompiled_and_replaced(tmp_path, suffix, corrupt):
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {"SENSORD_CACHE": str(tmp_path / "cache")}

    def run_program():
        return subprocess.check_output([sys.executable, tmp_path / "program.py"], env=environment, text=True).strip()

    assert run_program() == "42 True"
    (path,) = tmp_path.glob(f"cache/*/*.{suffix}")
    path.write_bytes(corrupt(path.read_bytes()))
    assert [run_program(), run_program()] == ["42 True", "42 False"]


def test_the_ring_acquires_and_releases_block_status():
    count_blocks, release_blocks = (numba.njit(f.py_func) for f in (ring._count_ready_blocks, ring._release_blocks))
    blocks = np.zeros((4, ring.BLOCK_BYTES // 4), np.uint32)
    blocks[[3, 0], 2:6] = 1, 7, 48, 1000  # status, frame count, first frame's offset, byte count
    assert count_blocks(blocks.ravel(), 3, 1 << 20) == (2, 14, 2000)
    release_blocks(blocks.ravel(), 3, 2)
    assert not blocks[:, 2].any()
    for function, instruction, ordering in (count_blocks, "load", "acquire"), (release_blocks, "store", "release"):
        (code,) = function.inspect_llvm().values()
        assert any(f"{instruction} atomic" in line and ordering in line for line in code.splitlines())


def write_modules(root, files):
    for name, text in files.items():
        (path := root / "sensord" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


@pytest.mark.parametrize(
    ("statement", "is_dependency"),
    [
        ("from sensord.package.callee import helper", True),
        ("lazy from sensord.package.callee import helper", True),
        ("import sensord.package.callee", True),
        ("lazy import sensord.package.callee as callee", True),
        ("def load():\n    from sensord.package import callee", True),
        ("from sensord.package import (\n    sibling,  # a comment\n    callee as alias,\n)", True),
        ("from sensord.package import helper", True),
        ("from sensord import package", True),
        ("from sensord.package import sibling", False),
        ("from sensord import __version__", False),
    ],
)
def test_cache_key_changes_only_with_imported_modules(statement, is_dependency, tmp_path):
    files = {
        "__init__.py": "lazy from sensord.package.callee import helper",
        "caller.py": statement,
        "package/__init__.py": "from sensord.package.callee import helper",
        "package/sibling.py": "",
    }
    keys = set()
    for value in 1, 2:
        callee = f"lazy import sensord.caller\nhelper = {value}"  # an import cycle
        root = write_modules(tmp_path / str(value), files | {"package/callee.py": callee})
        keys.add(compute_cache_key("sensord.caller", root))
    assert len(keys) == (2 if is_dependency else 1)


def create_entry(path, names, age_days):
    path.mkdir(parents=True)
    for name in names:
        (path / name).write_text("content")
    set_age(path, age_days)


def set_age(path, age_days):
    timestamp = time.time() - age_days * 86_400
    os.utime(path, (timestamp, timestamp), follow_symlinks=False)


def test_pruning_deletes_only_own_unused_entries(tmp_path):
    root, key, numba_files = tmp_path / "cache", "0123456789abcdef", ["kernel.nbi", "kernel.1.nbc"]
    create_entry(root / f"sensord.unused-{key}", numba_files, 31)
    create_entry(root / f"sensord.recent-{key}", numba_files, 29)
    create_entry(root / f"sensord.mixed-{key}", [*numba_files, "notes.txt"], 31)
    create_entry(root / "sensord-backup", numba_files, 31)
    create_entry(tmp_path / "outside", numba_files, 31)
    (root / f"sensord.link-{key}").symlink_to(tmp_path / "outside")
    (root / f"sensord.marker-{key}.cpython-315-numba-0.68.1").touch()
    (root / f"sensord.archive-{key}.tar").write_text("content")
    for path in *root.glob("*.link-*"), *root.glob("*.marker-*"), *root.glob("*.archive-*"):
        set_age(path, 31)

    prune_cache(root)

    remaining = {path.name.split("-")[0]: path for path in root.iterdir()}
    assert set(remaining) == {"sensord", "sensord.recent", "sensord.mixed", "sensord.link", "sensord.archive"}
    assert [path.name for path in remaining["sensord.mixed"].iterdir()] == ["notes.txt"]
    for directory in tmp_path / "outside", remaining["sensord.recent"], remaining["sensord"]:
        assert {path.name for path in directory.iterdir()} == set(numba_files)


def test_compilation_prunes_cache_and_use_renews_entry(tmp_path):
    def run_python(code):
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"SENSORD_CACHE": str(tmp_path)}, check=True)

    used = tmp_path / f"sensord.capture.histogram-{compute_cache_key('sensord.capture.histogram')}"
    unused = tmp_path / "sensord.capture.histogram-0123456789abcdef"
    for path in used, unused:
        create_entry(path, ["kernel.nbi"], 31)
    (tmp_path / "program.py").write_text(PROGRAM)
    run_python("import sensord.capture.histogram")
    run_python(f"import runpy; runpy.run_path({str(tmp_path / 'program.py')!r}, run_name='__main__')")
    assert (used / "kernel.nbi").exists()
    assert not unused.exists()
