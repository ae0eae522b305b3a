from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.conftest import require_programs, require_root
from tests.daemon.lab import Lab


@pytest.fixture
def short_tmp_path():
    """A temporary directory whose path is short enough for a Unix socket."""
    with TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture
def lab(short_tmp_path):
    require_root()
    require_programs("ip")
    with closing(Lab(short_tmp_path)) as lab:
        yield lab
