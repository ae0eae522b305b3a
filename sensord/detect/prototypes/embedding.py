"""The embedding of channels: a dense part from their features, and one dimension for each distinct token.

Each dimension is scaled by a learned weight and by its rarity. The similarity of two channels is their cosine.
"""

from dataclasses import dataclass

import numpy as np

from sensord.detect.prototypes.descriptors import FLAG_NAMES, QUANTITY_NAMES, TOKEN_NAMES, Descriptors

BIN_COUNT = 16  # of each quantity, one for each doubling
# The index in FEATURE_NAMES of each dense dimension
DIMENSION_FEATURES = np.repeat(
    np.arange(len(FLAG_NAMES) + len(QUANTITY_NAMES)), [1] * len(FLAG_NAMES) + [BIN_COUNT] * len(QUANTITY_NAMES)
)


@dataclass(frozen=True)
class Vectors:
    dense: np.ndarray  # float32 [row_count, len(DIMENSION_FEATURES)]
    tokens: np.ndarray  # uint32 [row_count, len(TOKEN_NAMES)]
    token_values: np.ndarray  # float32, like `tokens`: the coordinate in each token's dimension

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: np.ndarray | slice | list[int]) -> Vectors:
        return Vectors(self.dense[rows], self.tokens[rows], self.token_values[rows])

    def compute_squared_lengths(self) -> np.ndarray:
        """Return each row's similarity to an equal channel."""
        return np.vecdot(self.dense, self.dense) + np.vecdot(self.token_values, self.token_values)

    def normalise_rows(self, added_squared_length: np.ndarray | np.float32) -> Vectors:
        lengths = np.sqrt(self.compute_squared_lengths() + added_squared_length)[:, None]
        return Vectors(self.dense / lengths, self.tokens, self.token_values / lengths)

    def compute_similarities(self, other: Vectors) -> np.ndarray:
        """Return float32 [len(self), len(other)]."""
        similarities = self.dense @ other.dense.T
        if len(self) * len(other) <= 4096:
            is_equal = self.tokens[:, None] == other.tokens
            return similarities + (is_equal * self.token_values[:, None] * other.token_values).sum(2)
        for column in np.flatnonzero(self.tokens.any(0) & other.tokens.any(0)):
            present = np.flatnonzero(
                np.isin(self.tokens[:, column], other.tokens[:, column]) & (self.tokens[:, column] > 0)
            )
            values = (self.tokens[present, column, None] == other.tokens[:, column]) * other.token_values[:, column]
            similarities[present] += values * self.token_values[present, column, None]
        return similarities


def expand_features(features: np.ndarray) -> np.ndarray:
    """Return the dense dimensions of `features`: a flag as it is, and a quantity divided between two bins."""
    flag_count = len(FLAG_NAMES)
    dense = np.zeros((len(features), len(DIMENSION_FEATURES)), np.float32)
    dense[:, :flag_count] = features[:, :flag_count].clip(max=1)
    rows, quantities = np.nonzero(features[:, flag_count:])
    positions = np.log2(1 + features[rows, flag_count + quantities]).clip(max=BIN_COUNT - 1.001)
    columns, angles = flag_count + quantities * BIN_COUNT + positions.astype(np.intp), positions % 1 * (np.pi / 2)
    dense[rows, columns], dense[rows, columns + 1] = np.cos(angles), np.sin(angles)
    return dense


def compute_token_keys(tokens: np.ndarray) -> np.ndarray:
    """Return int64 keys that also tell the columns of `tokens` apart."""
    return np.arange(len(TOKEN_NAMES)) << 32 | tokens


@dataclass(frozen=True)
class Embedding:
    dimension_scales: np.ndarray  # float32 [len(DIMENSION_FEATURES)]
    token_scales: np.ndarray  # float32 [len(TOKEN_NAMES)]
    common_keys: np.ndarray  # int64, sorted and not empty: see `compute_token_keys`
    common_rarities: np.ndarray  # float32, parallel to `common_keys`; that of any other token is 1
    # float32 [1]: the squared length in a dimension that no two channels share, so that bare ones are not similar
    private_weight: np.ndarray

    def scale_channels(self, descriptors: Descriptors) -> Vectors:
        """Return the vectors before they are normalised."""
        keys = compute_token_keys(descriptors.tokens)
        indices = self.common_keys.searchsorted(keys).clip(max=len(self.common_keys) - 1)
        rarities = np.where(self.common_keys[indices] == keys, self.common_rarities[indices], descriptors.tokens > 0)
        dense = expand_features(descriptors.features) * self.dimension_scales
        return Vectors(dense, descriptors.tokens, rarities * self.token_scales)

    def embed_channels(self, descriptors: Descriptors) -> Vectors:
        """Return vectors for naming malware, in which a channel with only common values is similar to none."""
        return self.scale_channels(descriptors).normalise_rows(self.private_weight)

    def embed_directions(self, descriptors: Descriptors) -> Vectors:
        """Return unit vectors for recognising benign traffic, in which equal channels have similarity 1."""
        return self.scale_channels(descriptors).normalise_rows(np.float32(1e-9))


def select_leaders(vectors: Vectors, tau: float, max_count: int) -> list[int]:
    """Return the rows that open a prototype, in order: those less similar than `tau` to all that were opened before.

    Here a row's similarity to itself counts as 1, so that equal bare channels share a prototype.
    """
    lengths = np.sqrt(vectors.compute_squared_lengths())
    is_open, leaders = np.ones(len(vectors), bool), list[int]()
    while is_open.any() and len(leaders) < max_count:
        leaders.append(row := int(is_open.argmax()))
        is_open &= vectors.compute_similarities(vectors[[row]])[:, 0] < tau * lengths * lengths[row]
        is_open[row] = False
    return leaders
