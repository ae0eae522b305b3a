"""Create a virtual environment that the service's user can run: `python3 systemd/create_environment.py /opt/sensord`.

A virtual environment links to its interpreter. The unit hides the home and temporary directories, so an interpreter
that is installed there (by pyenv, uv or conda), or that only root can read, is copied into the environment first.
"""

import argparse
import os
import re
import shutil
import stat
import subprocess
import sys
import sysconfig
from pathlib import Path

HIDDEN_DIRECTORIES = "/root", "/home", "/run/user", "/tmp", "/var/tmp"  # by ProtectHome and PrivateTmp
INTERPRETER = Path(sys.executable).resolve()
BASE_PREFIX = Path(sys.base_prefix).resolve()


def is_accessible(path: Path) -> bool:
    """Whether the service's user can execute or traverse `path`."""
    is_hidden = any(path.is_relative_to(Path(directory).resolve()) for directory in HIDDEN_DIRECTORIES)
    return not is_hidden and all(each.stat().st_mode & stat.S_IXOTH for each in (path, *path.parents))


def copy_file(source: str | Path, destination: str | Path) -> None:
    shutil.copy2(source, destination)
    Path(destination).chmod(0o755 if Path(source).stat().st_mode & stat.S_IXUSR else 0o644)


def copy_interpreter(destination: Path) -> Path:
    """Copy the executable, standard library, headers and shared libraries. Returns the new executable."""
    standard_library = Path(sysconfig.get_path("stdlib")).resolve()
    for source in filter(Path.exists, (standard_library, Path(sysconfig.get_path("include")).resolve())):
        ignore = shutil.ignore_patterns("site-packages", "test")
        shutil.copytree(source, destination / source.relative_to(BASE_PREFIX), ignore=ignore, copy_function=copy_file)
    library_directory = destination / standard_library.parent.relative_to(BASE_PREFIX)
    for library in filter(Path.is_file, standard_library.parent.glob("*.so*")):
        if library.resolve().parent == library.parent and library.is_symlink():
            (library_directory / library.name).symlink_to(library.resolve().name)
        else:
            copy_file(library, library_directory / library.name)
    executable = destination / "bin" / INTERPRETER.name
    executable.parent.mkdir()
    executable.write_bytes(relocate_runpath(INTERPRETER.read_bytes(), sysconfig.get_config_var("LIBDIR")))
    for path in executable, *(directory for directory, _, _ in destination.walk()):
        path.chmod(0o755)
    return executable


def relocate_runpath(executable: bytes, library_directory: str) -> bytes:
    """pyenv links to libpython by an absolute RUNPATH. Replace it with a relative one of the same length."""
    absolute, relative = os.fsencode(library_directory), os.fsencode(f"$ORIGIN/../{Path(library_directory).name}")
    if len(relative) > len(absolute):
        return executable
    return re.sub(re.escape(absolute) + rb"(?=[\0:])", relative.ljust(len(absolute), b"/"), executable)


def create_environment(directory: Path) -> None:
    if directory.exists() and any(directory.iterdir()):
        sys.exit(f"{directory} is not empty; upgrade it with {directory}/bin/pip, or remove it first")
    os.umask(0o022)
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o755)
    interpreter = INTERPRETER if is_accessible(INTERPRETER) else copy_interpreter(directory / "interpreter")
    sys.exit(subprocess.call([interpreter, "-m", "venv", directory]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    create_environment(parser.parse_args().directory.absolute())
