"""Traffic of real stacks, servers and clients, recorded in a throw-away laboratory with no route out."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from pcaps.record import tools
from pcaps.record.lab import TMPFS_MOUNTS

PACKAGES = {
    "unshare": "util-linux",
    "mount": "mount",
    "ip": "iproute2",
    "tc": "iproute2",
    "ethtool": "ethtool",
    "tcpdump": "tcpdump",
    "openssl": "openssl",
    "sshd": "openssh-server",
    "ssh": "openssh-client",
    "nginx": "nginx-light",
    "vsftpd": "vsftpd",
    "curl": "curl",
}
SEARCH_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def record_rounds(output_directory: Path, rounds: int, seconds: float) -> None:
    _run_lab("rounds", output_directory, [str(rounds), str(seconds)], PACKAGES, rounds * (seconds + 40))


def record_tools(output_directory: Path, seconds: float, only: Sequence[str]) -> None:
    """Record the tools named in `only`, or all tools if it is empty."""
    names = {tool.name for tool in tools.TOOLS}
    if unknown := set(only) - names:
        raise OSError(f"unknown tool {', '.join(sorted(unknown))}; expected one of {', '.join(sorted(names))}")
    required = {p: package for p, package in tools.PACKAGES.items() if not only or p.startswith((*only, "nft"))}
    _run_lab(
        "tool_runs", output_directory, [str(seconds), *only], PACKAGES | required, len(tools.TOOLS) * (seconds + 10)
    )


def _run_lab(
    module: str, output_directory: Path, arguments: list[str], packages: dict[str, str], seconds: float
) -> None:
    """Run the laboratory as process 1 of new namespaces: its hosts, mounts and servers all end with it."""
    if os.geteuid() != 0:
        raise PermissionError("recording makes network namespaces: run it as root")
    missing = {package for program, package in packages.items() if not shutil.which(program, path=SEARCH_PATH)}
    if missing:
        raise FileNotFoundError(f"recording needs more programs: apt-get install {' '.join(sorted(missing))}")
    if any(output_directory.resolve().is_relative_to(hidden) for hidden in TMPFS_MOUNTS):
        raise OSError(f"the laboratory cannot write under {' or '.join(TMPFS_MOUNTS)}: choose another directory")
    output_directory.mkdir(parents=True, exist_ok=True)
    isolated = ["unshare", "--net", "--mount", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
    lab_command = [sys.executable, "-m", f"pcaps.record.{module}", str(output_directory.resolve()), *arguments]
    environment = {"PATH": SEARCH_PATH, "PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen([*isolated, *lab_command], env=environment) as process:
        try:
            status = process.wait(timeout=seconds + 30)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"the recording exceeded its timeout of {seconds + 30:.0f} s") from None
        finally:
            process.kill()
    if status:
        raise ChildProcessError(f"the recording process exited with status {status}")
