"""What the tasks of one capture point share: their parameters, and the names of their files in the work directory."""

import os
from dataclasses import dataclass
from pathlib import Path

from sensord.capture.points import CaptureFile
from sensord.config import Config
from sensord.detect.model import Model
from sensord.errors import SensordError
from sensord.version import __version__


@dataclass(frozen=True)
class Job:
    directory: Path
    model: Model
    config: Config
    capture_point: int
    partitions: list[list[CaptureFile]]
    main_stages: list[str]  # the names of the main lane's stages
    lanes: list[list[str]]  # those of each other lane
    window: range
    bpf_filter: str
    hash_seed: int
    is_surveyed: bool  # whether the files were selected by their true times, not by estimates

    def get_path(self, kind: str, *numbers: int) -> Path:
        return self.directory / "-".join([kind, *map(str, numbers)])


def check_environment(version: str, directory: Path, file_sizes: dict[Path, int]) -> None:
    """Raise SensordError unless this worker has sensord `version`, and shares `directory` and the captures."""
    if version != __version__:
        raise SensordError(f"a worker has sensord {__version__}, not {version}; install the same everywhere")
    for path, size in file_sizes.items():
        if not os.access(path, os.R_OK) or path.stat().st_size < size:
            raise SensordError(f"a worker does not see {path} as it is here; share it under the same path")
    if not os.access(directory, os.R_OK | os.W_OK):
        raise SensordError(
            f"a worker cannot write to {directory}; run the workers as this user, and put --out (without it, TMPDIR) "
            "on storage that they share under the same path"
        )
