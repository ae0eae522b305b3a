"""The systemd unit and the documented installation: the daemon under the unit's user and system call filter."""

import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from sensord.daemon.control import send_command
from sensord.jit.cache_directory import get_cache_root
from tests.conftest import ROOT, require_programs
from tests.waiting import TIMEOUT_SECONDS, read_json_lines, wait_until

UNIT = ROOT / "systemd/sensord.service"
CREATE_ENVIRONMENT = ROOT / "systemd/create_environment.py"
NOBODY = 65534
CAP_NET_RAW = 1 << 13


def get_unit_values(key):
    return re.findall(rf"(?m)^{key}=(.*)", UNIT.read_text())


def expand_system_calls(name):
    if not name.startswith("@"):
        return {name}
    listing = subprocess.check_output(["systemd-analyze", "syscall-filter", name], text=True)
    return set().union(*map(expand_system_calls, re.findall(r"(?m)^ +([@\w-]+)$", listing)))


def get_allowed_system_calls():
    """systemd.exec(5): the first list is an allow list that includes @default; later ones add to it or remove."""
    allowed = expand_system_calls("@default")
    for value in get_unit_values("SystemCallFilter"):
        names = set().union(*map(expand_system_calls, value.removeprefix("~").split()))
        allowed = allowed - names if value.startswith("~") else allowed | names
    return allowed


def find_dependencies(requirements, found):
    for requirement in map(Requirement, requirements):
        if requirement.name not in found and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            found[requirement.name] = distribution = metadata.distribution(requirement.name)
            find_dependencies(distribution.requires or (), found)
    return found


def install_file(source, destination):
    """Install a file as world-readable, regardless of the source's permissions."""
    source, destination = Path(source).resolve(), Path(destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.stat().st_mode & 0o004 and source.stat().st_dev == destination.parent.stat().st_dev:
        destination.hardlink_to(source)
    else:
        shutil.copy2(source, destination)
        destination.chmod(0o755)


def install_sensord(environment):
    """Emulate `pip install .` from the installed packages, since there may be no package index."""
    (site_packages,) = environment.glob("lib/python*/site-packages")
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for distribution in find_dependencies(requirements, {}).values():
        for file in distribution.files:
            if ".." not in file.parts and file.locate().is_file() and not (site_packages / file).exists():
                install_file(file.locate(), site_packages / file)
    for source, destination in ("sensord", ""), ("protocols", "protocols"), ("plugins", "plugins"):
        shutil.copytree(ROOT / source, site_packages / "sensord" / destination, copy_function=install_file)
    for directory, _, _ in site_packages.walk():
        directory.chmod(0o755)


def test_the_unit_is_valid_and_hardened(short_tmp_path):
    require_programs("systemd-analyze")
    (short_tmp_path / "sensord").touch(0o755)
    unit = short_tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/sensord/bin", str(short_tmp_path)))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    subprocess.run(["systemd-analyze", "security", "--offline=true", "--threshold=20", unit], check=True)


def test_the_installer_refuses_a_directory_that_is_not_empty(tmp_path):
    (tmp_path / "notes").write_text("text")
    result = subprocess.run([sys.executable, CREATE_ENVIRONMENT, tmp_path], capture_output=True, text=True)
    assert (result.returncode, os.listdir(tmp_path)) == (1, ["notes"])  # noqa: PTH208
    assert "is not empty" in result.stderr


def test_a_copied_executable_finds_its_library_despite_an_absolute_runpath(tmp_path):
    """pyenv links python to libpython with an absolute RUNPATH."""
    require_programs("gcc")
    library_directory, executable = tmp_path / "original/lib", tmp_path / "original/bin/program"
    for directory in library_directory, executable.parent:
        directory.mkdir(parents=True)
    for source, options in (
        ("int get_status(void) { return 7; }", ["-shared", "-o", library_directory / "libstatus.so"]),
        (
            "int get_status(void); int main(void) { return get_status(); }",
            ["-o", executable, f"-L{library_directory}", "-lstatus", f"-Wl,-rpath,{library_directory}"],
        ),
    ):
        subprocess.run(["gcc", "-xc", "-", *options], input=source, text=True, check=True)
    executable = (tmp_path / "original").rename(tmp_path / "copy") / "bin/program"
    assert subprocess.run([executable], capture_output=True).returncode == 127
    relocate_runpath = runpy.run_path(str(CREATE_ENVIRONMENT))["relocate_runpath"]
    executable.write_bytes(relocate_runpath(executable.read_bytes(), str(library_directory)))
    assert subprocess.run([executable]).returncode == 7


def test_the_service_runs_under_the_units_user_and_system_call_filter(lab):
    """The interpreter is installed under /home, which the service cannot read; nor can it read the clone."""
    require_programs("setpriv", "systemd-analyze")
    client, server = lab.add_host_pair()
    environment, home = lab.directory / "environment", lab.directory / "home"
    lab.directory.chmod(0o755)
    base_prefix, interpreter = Path(sys.base_prefix).resolve(), Path(sys.executable).resolve()
    (lab.directory / "users/python").mkdir(parents=True)
    server.run_shell(  # each command in a host has a mount namespace of its own
        f"umask 077; mount --bind {shlex.quote(str(base_prefix))} {lab.directory}/users/python;"
        f"cp {shlex.quote(str(CREATE_ENVIRONMENT))} {lab.directory}; mount --rbind {lab.directory}/users /home;"
        f"/home/python/{interpreter.relative_to(base_prefix)} {lab.directory / CREATE_ENVIRONMENT.name} {environment}"
    )
    install_sensord(environment)
    install_file(Path(__file__).with_name("confine.py"), lab.directory / "confine.py")

    server.start_daemon("-i", "eth0").stop()  # fills the cache, so that the kernels are not compiled once more
    shutil.copytree(get_cache_root(), home / "cache", ignore=shutil.ignore_patterns("*.tmp*"))
    config = home / "sensord.toml"
    config.write_text(re.sub(r'"/(var|run)/', rf'"{home}/\1/', (ROOT / "systemd/sensord.toml").read_text()))
    config.write_text(config.read_text().replace("# metrics =", "metrics =").replace("# conn =", "conn ="))
    subprocess.run(["chown", "-R", str(NOBODY), home], check=True)

    arguments = [config if each.endswith(".toml") else each for each in get_unit_values("ExecStart")[0].split()[1:]]
    hidden = {"/root", "/home", str(ROOT), str(base_prefix)} - {"/usr", "/usr/local"}
    mounts = [f"mount -t tmpfs -o mode=0 none {shlex.quote(path)}" for path in sorted(hidden, reverse=True)]
    capabilities = [f"--{kind}=-all,+net_raw" for kind in ("inh-caps", "ambient-caps", "bounding-set")]
    python = environment / "bin/python"
    command = (
        *("sh", "-ec", f'cd /; {"; ".join(mounts)}; exec "$@"', "-"),
        *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--no-new-privs", *capabilities),
        *(python, lab.directory / "confine.py", ",".join(get_allowed_system_calls())),
        *(python, "-m", "sensord", *arguments),
    )
    variables = shlex.split(get_unit_values("Environment")[0].replace("/var/cache/sensord", f"{home}/cache"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(lab.directory / "notify"))
        (lab.directory / "notify").chmod(0o777)
        manager.settimeout(1)
        variables += f"NOTIFY_SOCKET={manager.getsockname()}", f"HOME={home}", "PATH=/usr/sbin:/usr/bin:/sbin:/bin"
        process, notifications = server.start(*command, env=dict(each.split("=", 1) for each in variables)), []

        def receive_notification():
            assert process.poll() is None
            try:
                notifications.append(manager.recv(999))
            except TimeoutError:
                return None
            return notifications[-1]

        wait_until(lambda: receive_notification() == b"WATCHDOG=1")
    assert b"EXTEND_TIMEOUT_USEC" in notifications[0]
    assert b"READY=1" in notifications[-2]
    status = dict(re.findall(r"(\w+):\t(\w+)", Path(f"/proc/{process.pid}/status").read_text()))
    assert (int(status["CapEff"], 16), int(status["Uid"]), status["Seccomp"]) == (CAP_NET_RAW, NOBODY, "2")

    client.scan_ports("10.7.0.1")
    incident, sockets = (
        wait_until(lambda: read_json_lines(home / "var/log/sensord/incidents.jsonl"))[0],
        home / "run/sensord",
    )
    assert incident["src"] == "10.7.0.2"
    send_command(sockets, "reload")
    send_command(sockets, "teach", incident=incident["id"], label="inventory", force=True)  # trains in a child process
    assert send_command(sockets, "status")["model"] != incident["model"]
    process.terminate()
    assert process.wait(TIMEOUT_SECONDS) == 0
