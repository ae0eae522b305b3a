"""The model of channels: a forest over their features, the character model of names, and the decision thresholds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sensord.channels.features import FEATURE_NAMES
from sensord.detect.channel_forest import ChannelForest
from sensord.detect.channel_rules import compute_margins
from sensord.detect.forest import Forest
from sensord.detect.model_files import BUNDLED_DIRECTORY
from sensord.storage import tensor_file

BUNDLED_PATH = BUNDLED_DIRECTORY / "channels" / "channels.safetensors"
_SECTION = "channels"


@dataclass(frozen=True)
class ChannelModel:
    forest: ChannelForest
    name_weights: np.ndarray
    threshold: float  # the host margin from which an incident opens
    calibration: tuple[float, float]  # the slope and intercept from a margin to calibrated log-odds

    @classmethod
    def load(cls, path: Path = BUNDLED_PATH) -> ChannelModel:
        header, arrays = tensor_file.read_sections(path)[_SECTION]
        with tensor_file.translate_parse_errors(path):
            if tuple(header["features"]) != FEATURE_NAMES:
                raise ValueError("its features are not those of this release")
            forest = ChannelForest._make(
                Forest(*(arrays[f"{part}.{name}"] for name in Forest._fields)) for part in ChannelForest._fields
            )
            return cls(forest, arrays["name_weights"], header["threshold"], tuple(header["calibration"]))

    def save(self, path: Path) -> None:
        header = {"features": FEATURE_NAMES, "threshold": self.threshold, "calibration": self.calibration}
        arrays = {"name_weights": self.name_weights}
        for part, forest in self.forest._asdict().items():
            arrays |= {f"{part}.{name}": array for name, array in forest._asdict().items()}
        tensor_file.write_sections(path, {_SECTION: (header, arrays)}, permissions=0o644)

    def compute_margins(self, features: np.ndarray) -> np.ndarray:
        return compute_margins(self.forest, features)

    def to_confidence(self, margins: np.ndarray | float) -> np.ndarray:
        """Return the calibrated probability of an infection."""
        slope, intercept = self.calibration
        return 1 / (1 + np.exp(-(slope * np.asarray(margins, np.float64) + intercept)))
