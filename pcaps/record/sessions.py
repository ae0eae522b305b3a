"""The client sessions of the laboratory. Each checks that the server's response matches its label."""

import ftplib
import socket
import ssl
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPSConnection

from pcaps.protocols import words
from pcaps.record.lab import EXTERNAL_SERVER, HOME, INTERNAL_SERVER, PAGE_COUNT, PASSWORD, USER
from pcaps.wire.random_source import RandomSource


@dataclass
class Client:
    address: str
    server: str
    rng: RandomSource
    deadline: float

    def iter_until_deadline(self, max_count: int, pause: float) -> Iterator[int]:
        """Yield up to `max_count` indices about `pause` seconds apart, until the deadline but at least twice."""
        for index in range(max_count):
            yield index
            delay, remaining = self.rng.add_jitter(pause, 0.5), max(self.deadline - time.monotonic(), 0)
            if index and delay > remaining:
                return
            time.sleep(min(delay, remaining))

    def run_ssh(self, command: str, data: bytes = b"", guess: str = "") -> int:
        options = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", f"IdentityFile={HOME}/key"]
        options.append(f"PreferredAuthentications={'password' if guess else 'publickey'}")
        ssh = ["ssh", "-F", "/dev/null", "-T", "-b", self.address, *(f"-o{option}" for option in options)]
        environment = {"SSH_ASKPASS": f"{HOME}/askpass", "SSH_ASKPASS_REQUIRE": "force", "GUESS": guess}
        ssh += [f"{USER}@{self.server}", command]
        return subprocess.run(ssh, input=data, env=environment, capture_output=True, check=False).returncode

    def run_curl(self, scheme: str, path: str, *options: str, data: bytes = b"") -> int:
        curl = ["curl", "-q", "-sk", "--interface", self.address, "-o", "/dev/null", "-w", "%{response_code}", *options]
        return int(subprocess.run([*curl, f"{scheme}://{self.server}{path}"], input=data, capture_output=True).stdout)

    def connect_http(self, secure: bool) -> HTTPConnection:
        if not secure:
            return HTTPConnection(self.server, source_address=(self.address, 0))
        context = ssl.create_default_context(cafile=HOME / "site.crt")
        context.check_hostname = False
        return HTTPSConnection(self.server, source_address=(self.address, 0), context=context)

    def choose_scheme(self) -> str:
        return self.rng.choose_one("http", "https")

    def choose_page(self) -> str:
        return f"/{self.rng.randrange(PAGE_COUNT)}.bin"


def check_result(actual: object, *expected: object) -> None:
    if actual not in expected:
        raise RuntimeError(f"the laboratory's server returned {actual}; expected one of {expected}")


def get_status(connection: HTTPConnection, path: str) -> int:
    connection.request("GET", path)
    response = connection.getresponse()
    response.read()
    return response.status


def run_downloads(client: Client) -> None:
    for _ in client.iter_until_deadline(60, client.rng.log_uniform(0.3, 2)):
        check_result(
            client.run_curl(client.choose_scheme(), "/private" + client.choose_page(), "-u", f"{USER}:{PASSWORD}"), 200
        )


def run_pages(client: Client) -> None:
    for _ in client.iter_until_deadline(30, 2):
        connection = client.connect_http(client.rng.bernoulli(0.6))
        for _ in range(client.rng.log_uniform_int(1, 10)):
            check_result(get_status(connection, client.choose_page()), 200)
        connection.close()


def run_ssh_commands(client: Client) -> None:
    for _ in client.iter_until_deadline(20, client.rng.log_uniform(1, 5)):
        command = client.rng.choose_one("ls -l", "date", f"cat .{client.choose_page()}")
        check_result(client.run_ssh(command, guess=client.rng.choose_one("", PASSWORD)), 0)


def run_ssh_backup(client: Client) -> None:
    for _ in client.iter_until_deadline(8, 3):
        check_result(client.run_ssh("cksum", client.rng.random_bytes(20_000, 3_000_000)), 0)


def run_ftp_files(client: Client) -> None:
    for _ in client.iter_until_deadline(15, 3):
        check_result(client.run_curl("ftp", client.choose_page(), "-u", f"{USER}:{PASSWORD}"), 226)


def run_ssh_guessing(client: Client) -> None:
    for _ in client.iter_until_deadline(50, client.rng.log_uniform(0.05, 0.8)):
        check_result(client.run_ssh("true", guess=words.generate_password(client.rng)), 255)


def run_ftp_guessing(client: Client) -> None:
    for _ in client.iter_until_deadline(50, 0.05):
        with ftplib.FTP(client.server, source_address=(client.address, 0)) as ftp:
            ftp.sendcmd(f"USER {USER}")
            ftp.putcmd(f"PASS {words.generate_password(client.rng)}")
            check_result(ftp.getmultiline()[:3], "530")


def run_web_guessing(client: Client) -> None:
    scheme = client.choose_scheme()
    for _ in client.iter_until_deadline(200, client.rng.log_uniform(0.02, 0.3)):
        check_result(client.run_curl(scheme, "/private/", "-u", f"{USER}:{words.generate_password(client.rng)}"), 401)


def run_path_guessing(client: Client) -> None:
    connection, reuse = client.connect_http(secure=False), client.rng.choose_one(1, 20)
    for index in client.iter_until_deadline(600, client.rng.log_uniform(0.002, 0.05)):
        path = "/" + client.rng.choice(words.WORDS) + client.rng.choose_one(".php", ".bak", ".zip", "/.git/HEAD")
        check_result(get_status(connection, path), 404)
        if index % reuse == 0:
            connection.close()
    connection.close()


def run_rapid_requests(client: Client) -> None:
    secure = client.rng.bernoulli(0.3)
    for _ in client.iter_until_deadline(150 if secure else 500, 0.001):
        connection = client.connect_http(secure)
        check_result(get_status(connection, f"/?{client.rng.getrandbits(30)}"), 200)
        connection.close()


def run_slow_requests(client: Client) -> None:
    start, partial_data = client.rng.choose_one(
        (b"GET / HTTP/1.1\r\nHost: lab.example\r\n", b"X-a: b\r\n"),
        (b"PUT /upload/slow HTTP/1.1\r\nHost: lab.example\r\nContent-Length: 9000\r\n\r\n", b"a"),
    )
    connections = [
        socket.create_connection((client.server, 80), source_address=(client.address, 0))
        for _ in range(client.rng.log_uniform_int(15, 80))
    ]
    for index in client.iter_until_deadline(30, client.rng.choose_one(1, 3, 5)):
        for connection in connections:
            connection.sendall(partial_data if index else start)
    for connection in connections:
        connection.close()


def run_tls_upload(client: Client) -> None:
    data = client.rng.random_bytes(8_000_000, 25_000_000)
    check_result(client.run_curl("https", f"/upload/{client.address}", "-T", "-", data=data), 201)


def run_ssh_upload(client: Client) -> None:
    check_result(client.run_ssh("cat > /dev/null", client.rng.random_bytes(8_000_000, 25_000_000)), 0)


@dataclass(frozen=True)
class Session:
    name: str
    label: str
    run: Callable[[Client], None]
    workers: int = 1
    server: str = INTERNAL_SERVER


SESSIONS = (
    Session("downloads", "benign", run_downloads, server=EXTERNAL_SERVER),
    Session("pages", "benign", run_pages, 2),
    Session("ssh_commands", "benign", run_ssh_commands),
    Session("ssh_backup", "benign", run_ssh_backup),
    Session("ftp_files", "benign", run_ftp_files),
    Session("ssh_guessing", "brute_force", run_ssh_guessing, 2),
    Session("ftp_guessing", "brute_force", run_ftp_guessing, 8),
    Session("web_guessing", "brute_force", run_web_guessing),
    Session("path_guessing", "web_attack", run_path_guessing, 2),
    Session("rapid_requests", "http_flood", run_rapid_requests, 4),
    Session("slow_requests", "slow_dos", run_slow_requests, 3),
    Session("tls_upload", "exfiltration", run_tls_upload, server=EXTERNAL_SERVER),
    Session("ssh_upload", "exfiltration", run_ssh_upload, server=EXTERNAL_SERVER),
)
