"""The laboratory: this process's namespace holds the clients, and a second one, across a veth, the servers."""

import os
import secrets
import shutil
import socket
import subprocess
import time
from pathlib import Path

TMPFS_MOUNTS = ("/run", "/var/log")  # under private, empty file systems
HOME = Path("/run/lab")
INTERNAL_SERVER, EXTERNAL_SERVER = "10.77.0.1", "198.18.0.1"
NETWORKS = ("10.77.0.0/16", "198.18.0.0/16")
USER, USER_ID = "guest", 4242
PASSWORD = secrets.token_hex(8)
PAGE_COUNT = 40
SERVER_NETNS_PREFIX = ("ip", "netns", "exec", "servers")

SSHD = f"""
HostKey {HOME}/host_key
AuthorizedKeysFile {HOME}/key.pub
PidFile none
UsePAM no
StrictModes no
PasswordAuthentication yes
MaxStartups 200
LogLevel QUIET
"""
NGINX = f"""
daemon off;
user {USER};
pid {HOME}/nginx.pid;
events {{ worker_connections 4096; }}
worker_rlimit_nofile 8192;
http {{
    access_log off;
    client_max_body_size 100m;
    {" ".join(f"{kind}_temp_path {HOME}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))}
    server {{
        listen 80;
        listen 443 ssl;
        ssl_certificate {HOME}/site.crt;
        ssl_certificate_key {HOME}/site.key;
        ssl_protocols TLSv1.2 TLSv1.3;
        default_type text/html;
        root {HOME}/site;
        location /private/ {{ auth_basic staff; auth_basic_user_file {HOME}/htpasswd; alias {HOME}/site/; }}
        location = /login {{ return 200 "<html><body>Invalid user name or password.</body></html>"; }}
        location /upload/ {{ dav_methods PUT; }}
    }}
}}
"""
VSFTPD = f"""
listen=YES
local_enable=YES
anonymous_enable=NO
seccomp_sandbox=NO
isolate=NO
isolate_network=NO
pam_service_name=vsftpd
secure_chroot_dir={HOME}/empty
"""


def run_command(*command: object) -> str:
    return subprocess.run([str(part) for part in command], check=True, stdout=subprocess.PIPE, text=True).stdout


def build_lab() -> None:
    if os.getpid() != 1 or Path("/proc/net/route").read_text().count("\n") > 1:
        raise SystemExit("the laboratory runs only in namespaces of its own: use `python -m pcaps record`")
    for directory in TMPFS_MOUNTS:
        run_command("mount", "-t", "tmpfs", "-o", "mode=755", "lab", directory)
    for directory in ("/run/sshd", f"{HOME}/empty", f"{HOME}/site/upload"):
        Path(directory).mkdir(parents=True)
    _create_veth()
    _create_account()
    _create_site()
    _start_servers()


def add_client(address: str) -> None:
    run_command("ip", "address", "add", f"{address}/32", "dev", "wire")


def shape_link(megabits: int, offload: bool) -> None:
    state = "on" if offload else "off"
    for netns_prefix in ((), SERVER_NETNS_PREFIX):
        run_command(*netns_prefix, "ethtool", "-K", "wire", "tx", state, "tso", state, "gso", state)
        shaper = f"tbf rate {megabits}mbit burst 128k latency 50ms"
        run_command(*netns_prefix, "tc", "qdisc", "replace", "dev", "wire", "root", *shaper.split())


def _create_veth() -> None:
    run_command("ip", "netns", "add", "servers")
    run_command("ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", "servers")
    for address in (INTERNAL_SERVER, EXTERNAL_SERVER):
        run_command(*SERVER_NETNS_PREFIX, "ip", "address", "add", f"{address}/32", "dev", "wire")
    add_client("10.77.0.2")
    for netns_prefix in ((), SERVER_NETNS_PREFIX):
        run_command(*netns_prefix, "ip", "link", "set", "wire", "up")
        for network in NETWORKS:
            run_command(*netns_prefix, "ip", "route", "add", network, "dev", "wire")


def _create_account() -> None:
    """The account exists only in files mounted over /etc's, in this mount namespace."""
    hashed = run_command("openssl", "passwd", "-6", PASSWORD).strip()
    system = "".join(
        f"{name}:x:{index}:{index}::/:/bin/false\n" for name, index in (("root", 0), ("sshd", 100), ("nobody", 65534))
    )
    files = {
        "passwd": f"{system}{USER}:x:{USER_ID}:{USER_ID}::{HOME}/site:/bin/sh\n",
        "shadow": f"{USER}:{hashed}:19000:0:99999:7:::\n",
        "group": f"root:x:0:\n{USER}:x:{USER_ID}:\n",
    }
    for name, text in files.items():
        (HOME / name).write_text(text)
        run_command("mount", "--bind", HOME / name, f"/etc/{name}")
    (HOME / "htpasswd").write_text(f"{USER}:{hashed}\n")
    for key in ("host_key", "key"):
        run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", HOME / key)
    (HOME / "askpass").write_text('#!/bin/sh\necho "$GUESS"\n')
    (HOME / "askpass").chmod(0o755)


def _create_site() -> None:
    key = f"-newkey rsa:2048 -nodes -keyout {HOME}/site.key -out {HOME}/site.crt -subj /CN=lab.example"
    subprocess.run(["openssl", "req", "-x509", *key.split()], check=True, capture_output=True)
    os.chown(HOME / "site/upload", USER_ID, USER_ID)
    (HOME / "site/index.html").write_text("<!DOCTYPE html>\n" + "<p>Welcome to the laboratory.</p>\n" * 30)
    for index in range(PAGE_COUNT):
        (HOME / f"site/{index}.bin").write_bytes(os.urandom(int(200 * 1.2**index)))


def _start_servers() -> None:
    for name, text in {"sshd": SSHD, "nginx": NGINX, "vsftpd": VSFTPD}.items():
        (HOME / f"{name}.conf").write_text(text.lstrip())
    servers = {
        22: [str(shutil.which("sshd")), "-D", "-f", f"{HOME}/sshd.conf"],
        443: ["nginx", "-e", f"{HOME}/nginx.log", "-c", f"{HOME}/nginx.conf"],
        21: ["vsftpd", f"{HOME}/vsftpd.conf"],
    }
    for port, command in servers.items():
        subprocess.Popen([*SERVER_NETNS_PREFIX, *command], stdin=subprocess.DEVNULL)
        _wait_for_port(port)


def _wait_for_port(port: int) -> None:
    for _ in range(100):
        with socket.socket() as probe:
            if probe.connect_ex((INTERNAL_SERVER, port)) == 0:
                return
        time.sleep(0.1)
    raise SystemExit(f"the laboratory's server on port {port} did not start")
