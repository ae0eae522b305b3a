"""The layout of a model directory."""

from contextlib import suppress
from pathlib import Path

from sensord.errors import SensordError

BASE_FILE = "base.safetensors"  # written by `train`; absent if the directory builds on the bundled model
LESSONS_FILE = "lessons.safetensors"  # written by `teach`
TAUGHT_FILE = "taught.safetensors"  # derived: the base model with the lessons applied
MODEL_FILES = BASE_FILE, LESSONS_FILE, TAUGHT_FILE
MODEL_SECTION = "model"
SUMMARIES_SECTION = "summaries"  # of BASE_FILE: the cluster statistics that incremental updates replay
BUNDLED_DIRECTORY = Path(__file__).parent / "shipped"


def list_model_files(directory: Path) -> list[str]:
    """Return the names of the model files in `directory`. Unlike `Path.exists`, raise OSError if access is denied."""
    names = []
    for name in MODEL_FILES:
        with suppress(FileNotFoundError, NotADirectoryError):
            (directory / name).lstat()
            names.append(name)
    return names


def require_model_files(directory: Path) -> list[str]:
    """Return `list_model_files(directory)`, or raise SensordError if it is empty."""
    if not (names := list_model_files(directory)):
        raise SensordError(f"{directory} holds no model; make one with `sensord train` or `sensord teach`")
    return names
