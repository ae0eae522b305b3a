"""Data directories that are next to the package in a checkout, and inside it in a wheel."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def get_resource_directory(name: str) -> Path:
    return _PACKAGE_DIRECTORY / name if (_PACKAGE_DIRECTORY / name).is_dir() else _PACKAGE_DIRECTORY.parent / name
