"""The control socket: one line of JSON each way. Only the daemon's user and group can open it."""

import json
import os
import socket
import socketserver
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from threading import BoundedSemaphore, Thread
from typing import Any

from sensord.errors import SensordError

SOCKET_NAME = "control.sock"
MAX_REQUEST_BYTES, MAX_CLIENTS = 4096, 16
COMMAND_TIMEOUT = 600  # seconds


class ControlServer(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, directory: Path, commands: Mapping[str, Callable[..., Any]]) -> None:
        """The caller must hold the lock on `directory`, since an existing socket is replaced."""
        self.commands, self.path, self.client_semaphore = (
            commands,
            directory / SOCKET_NAME,
            BoundedSemaphore(MAX_CLIENTS),
        )
        self.path.unlink(missing_ok=True)
        try:
            super().__init__(str(self.path), _Handler)
        except OSError as error:
            raise SensordError(f"cannot create the socket {self.path}: {error}; choose another --sockets") from None
        self.path.chmod(0o660)
        Thread(target=self.serve_forever, args=(None,), daemon=True).start()

    def verify_request(self, request: Any, address: Any) -> bool:
        return self.client_semaphore.acquire(blocking=False)

    def process_request_thread(self, request: Any, address: Any) -> None:
        try:
            super().process_request_thread(request, address)
        finally:
            self.client_semaphore.release()


class _Handler(socketserver.StreamRequestHandler):
    server: ControlServer
    timeout = 5

    def handle(self) -> None:
        with suppress(TimeoutError, ConnectionError):
            self.wfile.write(json.dumps(self._execute_request(self.rfile.readline(MAX_REQUEST_BYTES))).encode() + b"\n")

    def _execute_request(self, line: bytes) -> dict[str, Any]:
        try:
            request = dict(json.loads(line))
            return {"result": self.server.commands[request.pop("command")](**request)}
        except (SensordError, OSError) as error:
            return {"error": str(error) or "the daemon is too busy to answer"}
        except ValueError, KeyError, TypeError, RecursionError:
            return {"error": f"invalid request; the commands are {', '.join(self.server.commands)}"}


def send_command(directory: Path, command: str, **arguments: Any) -> Any:
    """Send `command` to the daemon whose sockets are in `directory`, and return its result."""
    path = directory / SOCKET_NAME
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(COMMAND_TIMEOUT)
        try:
            connection.connect(os.fspath(path))
        except PermissionError:
            raise SensordError(f"{path} is for the daemon's user and group; join that group, or use sudo") from None
        except OSError:
            raise SensordError(f"no daemon answers at {path}; start `sensord run`, or give --sockets") from None
        connection.sendall(json.dumps({"command": command, **arguments}).encode() + b"\n")
        response = json.loads(connection.makefile("rb").readline() or '{"error": "the daemon did not answer"}')
    if "error" in response:
        raise SensordError(response["error"])
    return response["result"]
