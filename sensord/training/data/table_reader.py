"""A block-wise reader of tables: delimited text, optionally compressed, and Parquet."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from unicodedata import normalize

import numpy as np
import polars as pl
lazy import pyarrow
lazy import pyarrow.parquet

from sensord.errors import SensordError
from sensord.training.data.column_layout import LABEL, OVERFLOW, READABLE, ColumnLayout
from sensord.training.data.columns import HEADERLESS, LABEL_COLUMNS, is_identifier, normalize_column_names
from sensord.training.data.sampling import BlockSampler
from sensord.training.data.table import Table
from sensord.training.data.zeek_tables import ZeekTableConverter, is_zeek_log
from sensord.util.compression import open_text

MAX_CELLS = 1_000_000_000  # of a table that is read whole: 4 GB. All of CICIDS2017 has 220 million
MAX_COLUMNS = 2000
_BLOCK_CHARACTERS = 4 << 20
_PARQUET_BLOCK_CELLS = 1 << 19
_MAX_HEADER_LINES = 30


@dataclass
class ParsedTable:
    """The data rows of a file, or a sample of them, in order."""

    table: Table  # an empty label where the file gives none
    readable: np.ndarray  # False for rows that `table.dropped` counts
    ignored: list[str]  # columns that are not features
    raw_labels: list[str]  # the distinct values of the label column
    suspicious_features: list[str]  # columns of two values that equal the class, and so may be labels

    def select_labelled_rows(self, path: Path, label: str = "") -> Table:
        """Return the readable, labelled rows. A non-empty `label` replaces the file's labels."""
        table = self.table.select_rows(self.readable)
        if label:
            table.labels = np.full(len(table), label)
        if len(table) and (table.labels == "").all():
            raise SensordError(f"{path} has no labels; name their column with --label-column, or give all one --label")
        table.dropped += Counter({"no label": int((table.labels == "").sum())})
        return table.select_rows(table.labels != "")


def read_table(
    path: Path,
    label_column: str = "",
    model_features: Sequence[str] = (),
    benign_labels: Sequence[str] = (),
    sampler: BlockSampler | None = None,
) -> ParsedTable:
    """Read the table at `path`. Columns of `model_features` have the model's types; other types are inferred.

    `benign_labels` are additional labels, or glob patterns, of benign rows. Without `sampler`, every row is kept.
    """
    blocks, dropped, cell_count = [], Counter[str](), 0
    for layout, block in read_blocks(path, dropped, label_column, model_features):
        if sampler:
            sampler.add_block(block, layout, dropped)
        elif (cell_count := cell_count + block.height * block.width) > MAX_CELLS:
            raise SensordError(f"{path} has over {MAX_CELLS:,} cells; give a sample of its rows")
        else:
            blocks.append(block)
    frame, priorities = sampler.pop_sample(layout, dropped) if sampler else (pl.concat(blocks), None)
    labels = layout.resolve_labels(frame, benign_labels)
    table = replace(layout.build_table(frame, labels), dropped=dropped, priorities=priorities)
    ignored, raw_labels = layout.list_ignored_columns(table.names), frame[LABEL].unique().to_list()
    return ParsedTable(table, frame[READABLE].to_numpy(), ignored, raw_labels, labels.suspicious_columns)


def read_blocks(
    path: Path, dropped: Counter[str], label_column: str = "", model_features: Sequence[str] = ()
) -> Iterator[tuple[ColumnLayout, pl.DataFrame]]:
    """Yield at least one converted block of `path`, each with the same layout. Count invalid rows in `dropped`."""
    layout, is_parquet = None, path.suffix.lower() == ".parquet"
    try:
        for block in _read_parquet_blocks(path) if is_parquet else _read_text_blocks(path, dropped):
            layout = layout or ColumnLayout(path, block, label_column, model_features)
            yield layout, layout.convert_block(block, dropped)
    except (pl.exceptions.PolarsError, csv.Error) as error:
        raise _build_format_error(path, error) from None
    if layout is None:
        raise SensordError(f"{path} has no rows")


def _build_format_error(path: Path, error: Exception) -> SensordError:
    return SensordError(f"{path} cannot be read as a table: {str(error).splitlines()[0]}")


def _read_parquet_blocks(path: Path) -> Iterator[pl.DataFrame]:
    with path.open("rb") as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
            names = _deduplicate_names(normalize_column_names(table.schema_arrow.names))
            for batch in table.iter_batches(_PARQUET_BLOCK_CELLS // max(len(names), 1) + 1, use_threads=False):
                block = pl.DataFrame(batch.rename_columns(names))
                yield block.cast(pl.String).with_columns(pl.lit("").alias(OVERFLOW)).fill_null("")
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise _build_format_error(path, error) from None


def _read_text_blocks(path: Path, dropped: Counter[str]) -> Iterator[pl.DataFrame]:
    with open_text(path) as file:
        lines = file.readlines(_BLOCK_CHARACTERS)
        if not any(line.strip() for line in lines):
            return
        zeek = ZeekTableConverter(path) if is_zeek_log(lines[:_MAX_HEADER_LINES]) else None
        if zeek:
            lines = zeek.convert_lines(lines)
            separator, header, start = "\t", zeek.column_names, 0
            _check_column_count(path, header)
        else:
            separator, header, start = _find_header(path, lines[:_MAX_HEADER_LINES])
        schema = dict.fromkeys([*_deduplicate_names(normalize_column_names(header)), OVERFLOW], pl.String)
        lines, marks = lines[start:] or ["\n"], set[str]()
        while lines:
            text = "".join([separator * len(header), "\n", *lines]).encode()  # the first line sets the width
            block = pl.read_csv(
                text,
                has_header=False,
                separator=separator,
                quote_char=None if zeek else '"',
                schema=schema,
                truncate_ragged_lines=True,
            )
            if not text.isascii():  # full-width digits, accents in two parts, the typographic minus
                block = block.select(pl.all().str.normalize("NFKC").str.replace("^\u2212", "-"))
            block = block.select(pl.all().str.strip_chars().fill_null("")).filter(pl.any_horizontal(pl.all() != ""))
            named = (len(header) // 2, len(header) - 1)
            repeats = pl.all_horizontal(pl.nth(index) == normalize("NFKC", header[index]).strip() for index in named)
            rows = block.filter(~repeats)
            dropped += Counter({"repeated header": block.height - rows.height})
            if separator != "," and not zeek:  # spreadsheets with other separators may write decimal commas
                _check_decimal_mark(path, rows, marks)
                rows = rows.select(pl.all().str.replace(r"^(-?\d+),(\d+([eE][-+]?\d+)?)$", "${1}.${2}"))
            if rows.height:
                yield rows
            lines = file.readlines(_BLOCK_CHARACTERS)
            if zeek and lines:
                lines = zeek.convert_lines(lines) or ["\n"]  # a block of comments is not the end of the file


def _check_decimal_mark(path: Path, rows: pl.DataFrame, marks: set[str]) -> None:
    """Reject 12,345 and 12.345 unless other cells show the decimal mark. `marks` accumulates the marks seen."""
    sample = rows.gather_every(1 + rows.height // 2000)
    cells = pl.concat([sample[name] for name in sample.columns if name == OVERFLOW or not is_identifier(name)])
    cells = cells.filter(cells.str.contains(r"^-?\d+[.,]\d+$"))
    is_ambiguous = cells.str.contains(r"^-?[1-9]\d{0,2}[.,]\d{3}$")
    marks.update(cells.filter(~is_ambiguous).str.extract("([.,])").unique())
    for mark in {",", "."} - (marks or {"."}):
        if len(found := cells.filter(is_ambiguous & cells.str.contains(mark, literal=True))):
            raise SensordError(f"{path}: {found[0]} may be thousands; save the table without thousands separators")


def _find_header(path: Path, lines: list[str]) -> tuple[str, list[str], int]:
    """Return the separator, the column names and the index of the first data line. A title has fewer cells."""
    if any("\0" in line for line in lines):
        raise SensordError(f"{path} is not UTF-8 text; save the table as CSV (UTF-8) or Parquet")
    if lines[0].lstrip().startswith('{"'):
        raise SensordError(f"{path} is JSON; give the table as CSV, Parquet or a Zeek log in TSV")
    parsed = {separator: [next(csv.reader([line], delimiter=separator), []) for line in lines] for separator in ";\t|,"}
    widths = {separator: _find_modal_width(rows) for separator, rows in parsed.items()}
    separator = max(parsed, key=lambda separator: widths[separator][0])
    rows, width = parsed[separator], widths[separator][1]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    start = next((index for index, count in enumerate(filled) if count > 0.8 * min(width, max(filled))), 0)
    first = rows[start]
    _check_column_count(path, first)
    if not pl.Series(first).str.strip_chars().cast(pl.Float64, strict=False).is_finite().any():
        return separator, first, start + 1
    while not first[-1].strip():
        first.pop()
    if len(first) not in HEADERLESS:
        raise SensordError(f"{path} has no header, and its {len(first)} columns are not KDD's or UNSW-NB15's; add one")
    return separator, HEADERLESS[len(first)], start


def _check_column_count(path: Path, header: Sequence[str]) -> None:
    if not 1 < len(header) <= MAX_COLUMNS:
        raise SensordError(f"{path} is not a table of 2 to {MAX_COLUMNS} columns, separated by , ; | or tabs")


def _find_modal_width(rows: list[list[str]]) -> tuple[int, int]:
    """Return the frequency of the most common cell count in `rows`, and that cell count."""
    return max(((count, width) for width, count in Counter(map(len, rows)).items() if width > 1), default=(0, 0))


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    """Rename duplicate columns to identifiers. Keep the first, but the last of label columns, which are appended."""
    competitors = (names[index + 1 :] if name in LABEL_COLUMNS else names[:index] for index, name in enumerate(names))
    return [
        name if name and name not in others else f"unnamed_{index}"
        for index, (name, others) in enumerate(zip(names, competitors, strict=True))
    ]
