"""The bundled memory: the embedding, prototypes of benign channels, and prototypes of known malware."""

from dataclasses import asdict, dataclass, fields
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from sensord.detect.model_files import BUNDLED_DIRECTORY
from sensord.detect.prototypes.descriptors import FEATURE_NAMES, TOKEN_NAMES, Descriptors
from sensord.detect.prototypes.embedding import Embedding, Vectors
from sensord.storage import tensor_file

BUNDLED_PATH = BUNDLED_DIRECTORY / "channels" / "memory.safetensors"
# The lowest similarity at which a channel matches a prototype of malware: if the trees flag it, and if they clear it
SUSPECT_TAU, TAU = 0.35, 0.5
BENIGN_GAP = 0.15  # it must also be this much more similar to the prototype than any benign prototype is
MAX_THRESHOLD = 0.9  # a prototype that needs more is too much like benign traffic to be used


@dataclass(frozen=True)
class ShippedMemory:
    embedding: Embedding
    benign: Descriptors
    malware: Descriptors
    malware_names: tuple[str, ...]

    @classmethod
    def read(cls, path: Path) -> ShippedMemory:
        sections = tensor_file.read_sections(path)
        with tensor_file.translate_parse_errors(path):
            header, arrays = sections["embedding"]
            if tuple(header["inputs"]) != (*FEATURE_NAMES, *TOKEN_NAMES):
                raise ValueError("its features and tokens are not those of this release")
            benign, malware = (
                Descriptors(np.expm1(stored["features"].astype(np.float32)), stored["tokens"])
                for _, stored in (sections["benign"], sections["malware"])
            )
            embedding = Embedding(*(arrays[each.name] for each in fields(Embedding)))
            return cls(embedding, benign, malware, tuple(sections["malware"][0]["names"]))

    def write(self, path: Path) -> None:
        def pack_rows(rows: Descriptors) -> dict[str, np.ndarray]:
            return {"features": np.log1p(rows.features).astype(np.float16), "tokens": rows.tokens}

        sections: dict[str, tensor_file.Section] = {
            "embedding": ({"inputs": (*FEATURE_NAMES, *TOKEN_NAMES)}, asdict(self.embedding)),
            "benign": ({}, pack_rows(self.benign)),
            "malware": ({"names": self.malware_names}, pack_rows(self.malware)),
        }
        tensor_file.write_sections(path, sections, permissions=0o644)

    @cached_property
    def _benign_vectors(self) -> Vectors:
        return self.embedding.embed_channels(self.benign)

    @cached_property
    def malware_vectors(self) -> Vectors:
        return self.embedding.embed_channels(self.malware)

    def compute_thresholds(self, prototypes: Vectors, site_benign: Vectors) -> np.ndarray:
        """Return the similarity that each of `prototypes` needs, or infinity if it resembles benign traffic."""
        thresholds = np.full(len(prototypes), SUSPECT_TAU, np.float32)
        for start in range(0, len(prototypes), 256):
            chunk = slice(start, start + 256)
            for benign in self._benign_vectors, site_benign:
                nearest = prototypes[chunk].compute_similarities(benign).max(1, initial=0)
                thresholds[chunk] = np.maximum(thresholds[chunk], nearest + BENIGN_GAP)
        return np.where(thresholds > MAX_THRESHOLD, np.inf, thresholds)


@cache
def load_shipped_memory() -> ShippedMemory:
    return ShippedMemory.read(BUNDLED_PATH)
