"""Build the matrix of named features from the groups in which they are computed."""

from collections.abc import Sequence

import numpy as np

from sensord.flows import behaviour, cic
from sensord.flows.records import CIC_STATISTICS, Flows
from sensord.jit import Array, jit_helper, kernel, prefetch_element
from sensord.schema import features

_GROUPS = features.CIC, features.BEHAVIOUR, features.CONTEXT, features.PAYLOAD
_NO_STATISTICS = np.empty(0, CIC_STATISTICS)


class ColumnSelector:
    """Call it from one thread at a time."""

    def __init__(self, names: Sequence[str]) -> None:
        self._width = len(names)
        index_by_name = {name: column for column, name in enumerate(names)}
        pairs = (
            [(source_index, index_by_name[f.name]) for source_index, f in enumerate(group) if f.name in index_by_name]
            for group in _GROUPS
        )
        self._column_pairs = tuple(np.array(column_pairs, np.uint32).reshape(-1, 2) for column_pairs in pairs)
        self._needs_statistics = not cic.STATISTICAL_FEATURES.isdisjoint(names)
        cic_rows, behaviour_rows = np.zeros(1, cic.ROW), np.zeros(1, behaviour.ROW)
        self._scratch = cic_rows, cic_rows.view(np.float64), behaviour_rows, behaviour_rows.view(np.float32)

    def build_matrix(
        self, flows: Flows, snapshot_indices: np.ndarray, context: np.ndarray, payload: np.ndarray
    ) -> np.ndarray:
        """Return float32 [snapshot, name]. `context` and `payload` are those groups' matrices.

        Unknown names are 0, and so are CICFlowMeter's statistics if `flows` has none.
        """
        out = np.zeros((len(snapshot_indices), self._width), np.float32)
        statistics = flows.cic_statistics if self._needs_statistics else None
        records = flows.records, _NO_STATISTICS if statistics is None else statistics
        _fill_matrix(*records, snapshot_indices, context, payload, self._column_pairs, *self._scratch, out)
        return out


@jit_helper(forceinline=True)
def _copy_columns(values: Array, column_pairs: Array, out: Array) -> None:
    for pair_index in range(len(column_pairs)):
        out[column_pairs[pair_index, 1]] = values[column_pairs[pair_index, 0]]


@kernel
def _fill_matrix(
    flows: Array,
    statistics: Array,
    snapshot_indices: Array,
    context: Array,
    payload: Array,
    column_pairs: tuple[Array, ...],
    cic_rows: Array,
    cic_values: Array,
    behaviour_rows: Array,
    behaviour_values: Array,
    out: Array,
) -> None:
    """Fill `out` (float32 [n, width]) for `flows` (FLOW) at `snapshot_indices` [n].

    `statistics` is CIC_STATISTICS, parallel to `flows` or empty.
    `column_pairs` has a uint32 [k, 2] for each of _GROUPS: the source column, then the destination. `cic_rows` and
    `behaviour_rows` are scratch space of one ROW, and `cic_values` and `behaviour_values` are views of them.
    """
    for row in range(len(snapshot_indices)):
        prefetch_element(flows, snapshot_indices[min(row + 4, len(snapshot_indices) - 1)])
        flow = flows[snapshot_indices[row]]
        cic.fill_basic_features(flow, cic_rows[0])
        if len(statistics):
            cic.fill_statistical_features(flow, statistics[snapshot_indices[row]], cic_rows[0])
        behaviour.fill_behaviour_row(flow, behaviour_rows[0])
        _copy_columns(cic_values, column_pairs[0], out[row])
        _copy_columns(behaviour_values, column_pairs[1], out[row])
        _copy_columns(context[row], column_pairs[2], out[row])
        _copy_columns(payload[row], column_pairs[3], out[row])
