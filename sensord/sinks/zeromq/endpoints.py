"""Validate ZeroMQ endpoints, and manage the CURVE keys that authenticate remote ones."""

import os
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

import zmq
import zmq.utils.z85

from sensord.errors import SensordError
from sensord.storage.atomic import DIRECTORY_MODE

SYSTEM_SOCKET_DIRECTORY = Path("/run/sensord")


def get_default_socket_directory() -> Path:
    """Return the daemon's socket directory: the system directory if it is accessible, otherwise a per-user one."""
    if configured := os.environ.get("SENSORD_SOCKETS"):
        return Path(configured)
    if os.geteuid() == 0 or os.access(SYSTEM_SOCKET_DIRECTORY, os.X_OK):
        return SYSTEM_SOCKET_DIRECTORY
    return Path(os.environ.get("XDG_RUNTIME_DIR") or Path.home() / ".cache", "sensord")


def get_default_endpoint(socket_directory: Path) -> str:
    return f"ipc://{socket_directory / 'alerts.sock'}"


def is_local(endpoint: str) -> bool:
    """Return whether `endpoint` is an IPC or loopback endpoint. Raise SensordError if it is malformed."""
    try:
        if endpoint.startswith("ipc://") and len(endpoint) > len("ipc://"):
            return True
        parts = urlsplit(endpoint)
        if parts.scheme != "tcp" or not parts.hostname or not parts.port or parts.path or ";" in endpoint:
            raise ValueError
    except ValueError:
        raise SensordError(f"invalid endpoint {endpoint}; expected tcp://127.0.0.1:PORT or ipc://PATH") from None
    try:
        return parts.hostname == "localhost" or ip_address(parts.hostname).is_loopback
    except ValueError:
        return False


def make_keys(stem: Path) -> tuple[Path, Path]:
    """Create STEM.public (mode 0644) and STEM.secret (mode 0600). Raise SensordError if either exists."""
    paths = Path(f"{stem}.public"), Path(f"{stem}.secret")
    for path in paths:
        if os.path.lexists(path):
            raise SensordError(f"{path} exists; remove it, or choose another name")
    stem.parent.mkdir(DIRECTORY_MODE, parents=True, exist_ok=True)
    for path, key, mode in zip(paths, zmq.curve_keypair(), (0o644, 0o600), strict=True):
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(key + b"\n")
    return paths


def read_key(path: str | Path) -> bytes:
    key = Path(path).read_bytes().strip()
    if len(key) != 40 or not set(key) <= set(zmq.utils.z85.Z85CHARS):
        raise SensordError(f"{path} contains no CURVE key (40 Z85 characters); create one with `sensord keys`")
    return key
