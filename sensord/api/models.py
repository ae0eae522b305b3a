"""Resolve the `model` argument of the API functions."""

import os
from pathlib import Path

from sensord.detect.model import Model
from sensord.errors import SensordError
lazy from sensord.training.incremental.teaching import load_current_model

ModelSource = Model | str | os.PathLike[str] | None  # a model, its directory, or None for the bundled one
_LONG_FLOW_PACKETS = 4


def resolve_model(source: ModelSource) -> Model:
    return source if isinstance(source, Model) else load_model(source)


def load_model(directory: str | os.PathLike[str] | None = None) -> Model:
    """Load the model in `directory`, or the bundled one.

    If taught.safetensors is missing, damaged, unreadable or out of date, the lessons are applied again in memory.
    """
    return load_current_model(Path(directory)) if directory else Model.load()


def check_meter(model: Model) -> None:
    """Raise SensordError if `model` was trained on tables of the original CICFlowMeter.

    That meter's flag columns are 0 or 1 in flows of any length, whereas sensord's count the packets with the flag.
    """
    ack_count, packet_count = (
        model.baseline_percentiles.get(name, (0, 0, 0))[2] for name in ("ack_packets", "fwd_packets")
    )
    if ack_count == 1 and packet_count > _LONG_FLOW_PACKETS:
        raise SensordError(
            f"model {model.version} was trained on another meter's tables, whose features differ from sensord's, so it "
            "would raise false incidents; train on captures or on `sensord flows` output, or pass --force"
        )
