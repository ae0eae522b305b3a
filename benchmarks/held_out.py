"""Models that were fitted without an input, for the end-to-end evaluation.

`make model` writes a directory for each fold, and one for the test split, in the layout of the bundled models.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

from benchmarks.splits import TEST_FOLD
from sensord.detect import channel_model
from sensord.detect.channel_model import ChannelModel
from sensord.detect.model import Model
from sensord.detect.model_files import BUNDLED_DIRECTORY
from sensord.detect.web import detector as web_detector
from sensord.detect.web.model import SHIPPED_MODEL_PATH, read_model
from sensord.sources.logs import conn_source

_load_flow_model, _load_channel_model, _load_web_model = map(cache, (Model.load, ChannelModel.load, read_model))


def get_held_out_path(directory: Path, fold: int, bundled_path: Path = BUNDLED_DIRECTORY) -> Path:
    """Return the counterpart of `bundled_path` that is fitted without `fold`, and create its parent directory."""
    path = directory / ("test" if fold == TEST_FOLD else f"fold-{fold}") / bundled_path.relative_to(BUNDLED_DIRECTORY)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def use_held_out_models(directory: Path | None, fold: int) -> Iterator[Model]:
    """Replace the bundled models by those fitted without `fold`, unless `directory` is None. Yield the flow model."""
    if not directory:
        yield _load_flow_model()
        return
    channels = _load_channel_model(get_held_out_path(directory, fold, channel_model.BUNDLED_PATH))
    web = _load_web_model(get_held_out_path(directory, fold, SHIPPED_MODEL_PATH))
    conn_log_directory = get_held_out_path(directory, fold, conn_source.BUNDLED_MODEL_DIRECTORY)
    with (
        patch.object(ChannelModel, "load", lambda: channels),
        patch.object(web_detector, "read_model", lambda: web),
        patch.object(conn_source, "BUNDLED_MODEL_DIRECTORY", conn_log_directory),
    ):
        yield _load_flow_model(get_held_out_path(directory, fold))
