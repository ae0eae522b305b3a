"""The check runs in its own process, since this one has the kernels of other tests."""

import gc
import subprocess
import sys
from pathlib import Path

from sensord import jit
from sensord.capture.live.interfaces import LiveInput
from sensord.config import Config, Suppression
from sensord.daemon import warmup
from sensord.detect.model import Model
from sensord.engine.extensions import Extensions
from sensord.jit.decorators import _Dispatcher
from tests.daemon.test_components import Replay


def list_loaded_kernels():
    dispatchers = (each for each in gc.get_objects() if type(each) is _Dispatcher and each.is_kernel)
    return {f"{each.py_func.__module__}.{each.__name__} {types}" for each in dispatchers for types in each.overloads}


def print_late_kernels(marker_path):
    """Print the kernels that the demo capture needs after the warm-up of a first start."""
    jit.get_marker_path, jit.has_compiled = lambda module: Path(marker_path), lambda: False
    config, replay = Config(suppress=(Suppression(port=1),)), Replay()
    warmup.load_kernels(config, Model.load(), LiveInput([], 0, False, 1))
    gc.unfreeze()
    loaded, extensions = (
        list_loaded_kernels(),
        Extensions(config, replay.engine.model, replay.engine.source.signatures.services),
    )
    replay.engine.reload(replay.engine.model, config)
    incident_count = sum(len(extensions.process_result(result)) for result in replay.engine.run())
    assert incident_count >= 4
    assert len(loaded) >= 40
    print(*sorted(list_loaded_kernels() - loaded), sep="\n", end="")


def test_no_kernel_is_loaded_after_warmup(tmp_path):
    script = f"import {__name__} as module; module.print_late_kernels({str(tmp_path / 'marker')!r})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, cwd=Path(__file__).parents[2]) == ""
