"""The on-disk cache of compiled kernels: numba's, with a transitive key, checksums and faster loading."""

import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import caching

from sensord import log
from sensord.jit.cache_directory import acquire_entry, get_cache_root, prune_cache
from sensord.jit.cache_key import compute_cache_key


@cache
def _handle_first_miss() -> None:
    """Log the compilation, and prune the cache, which grows only then."""
    log.info("compiling kernels; this happens once", cache=str(get_cache_root()))
    prune_cache(get_cache_root())


def has_compiled() -> bool:
    """Return whether this process had to compile a kernel."""
    return _handle_first_miss.cache_info().currsize > 0


def get_marker_path(module: str) -> Path:
    """Return a path in the cache that changes whenever a kernel that `module` imports must be recompiled."""
    compiler = f"{sys.implementation.cache_tag}-numba-{numba.__version__}"
    return acquire_entry(f"{module}-{compute_cache_key(module)}.{compiler}")


class _CacheLocator(caching.UserProvidedCacheLocator):
    def __init__(self, function: Any, file: str) -> None:
        super().__init__(function, file)
        self._cache_path = str(acquire_entry(f"{function.__module__}-{compute_cache_key(function.__module__)}"))

    @classmethod
    def from_function(cls, function: Any, file: str) -> _CacheLocator:
        return cls(function, file)


class _CacheSerializer(caching.CompileResultCacheImpl):
    _locator_classes = [_CacheLocator]  # noqa: RUF012

    def reduce(self, compiled: Any) -> Any:
        """Omit what only slows loading: the bitcode, as a kernel is never inlined, and the typed source listing."""
        (name, code_format, (machine_code, _)), *rest = super().reduce(compiled._replace(type_annotation=""))
        stub = binding.parse_assembly(f'define void @"{compiled.fndesc.llvm_cpython_wrapper_name}"() {{ ret void }}')
        return (name, code_format, (machine_code, stub.as_bitcode())), *rest[:-1], ()  # no helper uses its environment


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


def _verify_cache_file(path: str) -> bool:
    """Return whether `path` is readable and ends in its checksum; delete it otherwise."""
    with suppress(OSError):
        content = Path(path).read_bytes()
        if content[:-4].strip(b"\0") and content[-4:] == _compute_checksum(content[:-4]):
            return True
    if os.path.lexists(path):
        log.warning("corrupt or unreadable kernel cache file; recompiling", path=path)
        with suppress(OSError):
            Path(path).unlink()
    return False


class _ChecksummedCacheFile(caching.IndexDataCacheFile):
    """Appends a checksum, which numba's reader ignores, to each file, so that corrupt machine code is a cache miss."""

    def _load_index(self) -> Any:
        return super()._load_index() if _verify_cache_file(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _verify_cache_file(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, filepath: str) -> Iterator[io.BytesIO]:
        buffer = io.BytesIO()
        yield buffer
        with super()._open_for_write(filepath) as file:
            file.write(buffer.getvalue() + _compute_checksum(buffer.getvalue()))


class KernelCache(caching.FunctionCache):
    _impl_class = _CacheSerializer

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _ChecksummedCacheFile(self._cache_path, self._impl.filename_base, source_stamp)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Use the names of the argument types, which load faster than the types."""
        return super()._index_key(tuple(map(str, signature)), codegen)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load machine code without numba's compiler, whose imports would double the start-up time."""
        compiled = self._load_overload(signature, context)
        if compiled is None:
            _handle_first_miss()
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # on a full disk, the next process compiles again
            super().save_overload(signature, compiled)
