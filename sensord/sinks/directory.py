"""Replace the files of a results directory as a set, so that it never has a partial file or files of two runs."""

import os
import shutil
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import current_thread, main_thread

from sensord.capture.inputs import RESULTS_MANIFEST, WORK_DIRECTORY
from sensord.sinks.owners import CONTENT_CHECKS, is_analysis_summary
from sensord.storage.atomic import DIRECTORY_MODE, UnwritableDirectoryError, write_atomically
from sensord.storage.directories import lock_directory
from sensord.storage.ownership import Owner, OwnershipError, check_not_input, read_tag

STAGING_DIRECTORY = ".sensord-draft"
COMMIT_MARKER = "summary.json"  # removed first and installed last, so its presence implies a complete set


@contextmanager
def stage_results(
    directory: Path, expected_names: tuple[str, ...] = (), input_paths: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yield an empty staging directory. On success, its files replace those of the previous run in `directory`.

    No other file is modified. OwnershipError is raised on entry if one of `expected_names` has another owner, or if one
    of `input_paths` is a file of the previous run.
    """
    with lock_directory(directory):
        manifest_path = directory / RESULTS_MANIFEST
        staging_directory = directory / STAGING_DIRECTORY
        owner = _get_owner(directory)
        listed_names = os.fsdecode(manifest_path.read_bytes()).splitlines() if manifest_path.exists() else []

        def find_replaceable(new_names: Iterable[str]) -> set[str]:
            """Return the earlier run's unmodified files, and raise if any other has one of `new_names`."""
            names = {
                name
                for name in listed_names
                if _is_inside_directory(directory, name) and not owner.find_conflict(directory / name)
            }
            _check_conflicts(directory, set(new_names) - names, owner)
            return names

        check_not_input([directory / name for name in {*listed_names, *expected_names}], input_paths)
        find_replaceable(expected_names)
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
        try:
            staging_directory.mkdir(DIRECTORY_MODE)
        except OSError as error:
            raise UnwritableDirectoryError(error, directory) from None
        try:
            yield staging_directory
            staged_names = {
                str(path.relative_to(staging_directory)) for path in staging_directory.rglob("*") if path.is_file()
            }
            for name in staged_names:
                owner.write_tag(staging_directory / name)
            previous_names = find_replaceable(staged_names)
            with _defer_signals():
                # The earlier results are moved only once the new manifest is complete.
                with write_atomically(
                    manifest_path,
                    before_rename=lambda _: _move_previous_files(
                        directory, previous_names, staging_directory / STAGING_DIRECTORY
                    ),
                ) as manifest:
                    manifest.write(os.fsencode("".join(f"{name}\n" for name in sorted(staged_names))))
                for name in sorted(staged_names, key=COMMIT_MARKER.__eq__):
                    (directory / name).parent.mkdir(DIRECTORY_MODE, parents=True, exist_ok=True)
                    (staging_directory / name).rename(directory / name)
            shutil.rmtree(directory / WORK_DIRECTORY, ignore_errors=True)  # of this run, or of an interrupted one
        except OSError as error:
            if isinstance(error.filename, str):  # report the final path, not the staging path
                error.filename = error.filename.replace(f"{STAGING_DIRECTORY}/", "")
            raise
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _get_owner(directory: Path) -> Owner:
    """Return the owner `analyze`. It owns untagged files only if summary.json is untagged and not the daemon's."""
    summary_path = directory / COMMIT_MARKER
    if summary_path.is_file():
        is_untagged_analysis = not read_tag(summary_path) and is_analysis_summary(summary_path)
    else:
        # A staging directory without a summary means that the process was killed during the replacement.
        is_untagged_analysis = (directory / STAGING_DIRECTORY).exists()
    return Owner("analyze", lambda path: is_untagged_analysis and CONTENT_CHECKS.get(path.name, Path.is_file)(path))


def _is_inside_directory(directory: Path, name: str) -> bool:
    return (directory / name).parent.resolve().is_relative_to(directory.resolve()) and not (directory / name).is_dir()


def _check_conflicts(directory: Path, names: set[str], owner: Owner) -> None:
    for name in sorted(names):
        if os.path.lexists(directory / name):
            conflict = owner.find_conflict(directory / name) or "is not an output of `sensord analyze`"
            raise OwnershipError(f"{directory / name} {conflict}; move or delete it, or choose another directory")


def _move_previous_files(directory: Path, names: set[str], destination: Path) -> None:
    """Move the files `names` into `destination`. Unlike deletion, renaming takes constant time."""
    destination.mkdir()
    for index, name in enumerate(sorted(names, key=COMMIT_MARKER.__ne__)):
        with suppress(FileNotFoundError):
            (directory / name).rename(destination / str(index))
    for subdirectory in {(directory / name).parent for name in names} - {directory}:
        with suppress(OSError):  # not empty: it contains user files
            subdirectory.rmdir()


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Defer SIGINT, SIGTERM and SIGHUP until the block exits. Outside the main thread, do nothing."""
    signal_numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if current_thread() is main_thread() else ()
    caught: list[int] = []
    handlers = {number: signal.signal(number, lambda number, frame: caught.append(number)) for number in signal_numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for deferred_signal in caught:
            signal.raise_signal(deferred_signal)
