"""Structured arrays as one plain array for each field, so that a stored table survives a change of its layout."""

from collections.abc import Iterator, Mapping

import numpy as np

KEY_ONLY = np.dtype([("key", np.int32)])  # views a set of fingerprints as a hash table


def _list_fields(prefix: str, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    if rows.dtype.names:
        for name in rows.dtype.names:
            yield from _list_fields(f"{prefix}.{name}", rows[name])
    else:
        yield prefix, rows


def split_fields(prefix: str, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return a copy of each field of the structured array `rows`, keyed by `prefix` and the field's name."""
    return {key: field.copy() for key, field in _list_fields(prefix, rows)}


def join_fields(prefix: str, arrays: Mapping[str, np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Invert `split_fields`. `dtype` has a field `key`."""
    rows = np.zeros(len(arrays[f"{prefix}.key"]), dtype)
    for key, field in _list_fields(prefix, rows):
        if key in arrays:  # a field that was added later starts at zero
            field[...] = arrays[key]
    return rows


def split_slots(prefix: str, table: np.ndarray) -> dict[str, np.ndarray]:
    """Return the rows of the hash table `table` whose `key` is not 0, with their slots."""
    slots = np.flatnonzero(table["key"])
    return {f"{prefix}.slots": slots} | split_fields(prefix, table[slots])


def restore_slots(prefix: str, arrays: Mapping[str, np.ndarray], table: np.ndarray) -> None:
    """Write a result of `split_slots` to the empty `table`. Raise ValueError if a slot is out of range."""
    slots = arrays[f"{prefix}.slots"].astype(np.intp)
    if not ((slots >= 0) & (slots < len(table))).all():
        raise ValueError(f"{prefix}.slots has a value outside 0 to {len(table) - 1}")
    table[slots] = join_fields(prefix, arrays, table.dtype)
