"""Shared fixtures: the executable, the reference data, and checks of each test's system requirements."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("SENSORD_SHARED", ROOT.parent / "shared"))
SENSORD = [sys.executable, "-m", "sensord"]

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def require_condition(condition, reason):
    """Skip the test if a requirement is not met; in CI, fail instead."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_programs(*names):
    for name in names:
        require_condition(shutil.which(name), f"needs the program {name}")


def require_root():
    require_condition(os.geteuid() == 0, "needs root, to make network namespaces")


@pytest.fixture(scope="session")
def shared():
    require_condition((SHARED / "captures").is_dir(), "needs the reference data; point SENSORD_SHARED at it")
    return SHARED


@pytest.fixture(scope="session")
def sensord():
    """Run the executable and return the finished process; `status` is the exit status to expect."""

    def run(*args, status=0, **options):
        options = {"capture_output": True, "text": True, "cwd": ROOT, "timeout": 600} | options
        done = subprocess.run([*SENSORD, *map(str, args)], **options)
        assert done.returncode == status, done.stderr
        if isinstance(done.stderr, str):  # whichever test comes first finds the cache empty
            done.stderr = re.sub(r".*compiling kernels.*\n", "", done.stderr)
        return done

    return run
