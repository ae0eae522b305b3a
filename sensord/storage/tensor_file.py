"""The file format of models and daemon state: sections of named arrays with a JSON header, as safetensors."""

import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from sensord.errors import PARSE_ERRORS, SensordError
from sensord.storage.atomic import FILE_MODE, write_atomically
from sensord.storage.directories import create_shared_directory, inherit_user_and_group
from sensord.storage.ownership import OwnershipError
from sensord.util.text import escape_unprintable

FORMAT_VERSION = 1

Section = tuple[dict[str, Any], Mapping[str, np.ndarray]]  # a header and its arrays


class CorruptFileError(SensordError):
    cause = ""


@contextmanager
def translate_parse_errors(path: Path) -> Iterator[None]:
    """Convert errors that are raised while the content of `path` is parsed to CorruptFileError."""
    try:
        yield
    except (safetensors.SafetensorError, zlib.error, *PARSE_ERRORS) as error:
        cause = escape_unprintable(f"missing key {error}" if isinstance(error, KeyError) else str(error), 200)
        corrupt_error = CorruptFileError(
            f"{path} is damaged or not a sensord file ({cause}); restore it or train again"
        )
        corrupt_error.cause = cause
        raise corrupt_error from None


def compute_digest(section: Section) -> str:
    """Return a hash of the header and all arrays of `section`, as 12 hexadecimal digits."""
    header, arrays = section
    hashed = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        hashed.update(f"{name} {array.dtype} {array.shape}".encode())
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()[:12]


def write_sections(path: Path, sections: Mapping[str, Section], permissions: int = FILE_MODE) -> None:
    """Replace `path` atomically: a reader sees the old content or the new, also after a crash."""
    headers = {name: {"header": section[0], "digest": compute_digest(section)} for name, section in sections.items()}
    arrays = {
        f"{name}/{key}": np.ascontiguousarray(array)
        for name, section in sections.items()
        for key, array in section[1].items()
    }
    metadata = {"sensord": json.dumps({"format": FORMAT_VERSION, "sections": headers})}
    create_shared_directory(path.parent)
    check_replaceable(path)
    with write_atomically(path, durably=True, permissions=permissions, before_rename=inherit_user_and_group) as file:
        _write_tensors(file, arrays, metadata)


def _write_tensors(file: BinaryIO, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    """Write the contiguous, little-endian `arrays`. The library's `save` would copy all of them twice."""
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # so that each array is aligned
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        array, start, end = arrays[name], end, end + arrays[name].nbytes
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(arrays[name].reshape(-1).view(np.uint8).data)


def check_replaceable(path: Path) -> None:
    """Raise OwnershipError if `path` is another program's safetensors file. A corrupt file may be replaced."""
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
        if "sensord" not in (file.metadata() or {}):
            raise OwnershipError(f"{path} is not a sensord model file; move it, or choose another model directory")


def read_sections(path: Path, section_name: str | None = None) -> dict[str, Section]:
    """Return all sections in stored order, or only the one named `section_name`."""
    path.open("rb").close()  # safetensors' own error omits the errno
    with translate_parse_errors(path), safetensors.safe_open(path, "numpy") as file:
        contents = json.loads(file.metadata()["sensord"])
        if contents["format"] > FORMAT_VERSION:
            raise SensordError(f"{path} has format {contents['format']}, from a newer release; upgrade sensord")
        keys = defaultdict(list)
        for owner, _, key in (name.partition("/") for name in file.keys()):  # noqa: SIM118 (not a dict)
            keys[owner].append(key)
        sections: dict[str, Section] = {}
        for name in [section_name] if section_name else contents["sections"]:
            arrays = {key: file.get_tensor(f"{name}/{key}") for key in keys[name]}
            sections[name] = contents["sections"][name]["header"], arrays
            if compute_digest(sections[name]) != contents["sections"][name]["digest"]:
                raise ValueError(f"the checksum of section {name!r} does not match")
        return sections
