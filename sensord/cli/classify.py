"""sensord classify"""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain, repeat
from pathlib import Path
from typing import BinaryIO

import click
import msgspec
lazy import polars
lazy import pyarrow.parquet

import sensord
from sensord.api.descriptions import format_counts, format_scores
from sensord.cli.common import PATH, UNCHECKED_PATH, json_option, model_directory_option
from sensord.errors import SensordError
lazy from sensord.sinks.owners import CLASSIFY
lazy from sensord.storage.ownership import check_not_input, write_output

_ROW_GROUP_SIZE = 1 << 18


@click.command("classify")
@click.argument("table", type=UNCHECKED_PATH, help="A table with the model's columns.")
@model_directory_option(required=True)
@click.option(
    "--output", "-o", type=PATH, metavar="FILE", help=".csv or .parquet. Without it, CSV goes to standard output."
)
@json_option
def classify_table(table: Path, directory: Path, output: Path | None, as_json: bool) -> None:
    """Predict and score each row of a table, in order."""
    if as_json and not output:
        raise SensordError("--json prints the counts on standard output; give the rows a file with -o")
    if output:  # fail before the table is read
        check_not_input([output], [table])
        CLASSIFY.check_file(output)
    with ExitStack() as stack:
        file = stack.enter_context(write_output(output, CLASSIFY)) if output else sys.stdout.buffer
        is_parquet = output and output.suffix.lower() == ".parquet"
        write_block = _create_parquet_writer(file, stack) if is_parquet else _create_csv_writer(file)
        classified = sensord.classify(table, directory, on_verdicts=write_block)
    row_count, predictions, dropped = classified.row_count, classified.predictions, classified.dropped
    if as_json:
        scores = msgspec.to_builtins(classified.scores)
        print(json.dumps({"rows": row_count, "predictions": predictions, "dropped": dropped, "scores": scores}))
    else:
        dropped_summary = f"; not judged: {format_counts(dropped)}" if dropped else ""
        print(f"{row_count:,} rows: {format_counts(predictions)}{dropped_summary}", file=sys.stderr)
        if classified.scores:
            print(format_scores(classified.scores, "label"), file=sys.stderr)


def _create_csv_writer(file: BinaryIO) -> Callable[[polars.DataFrame], object]:
    is_first = chain([True], repeat(False))
    return lambda verdicts: file.write(verdicts.write_csv(include_header=next(is_first), float_precision=6).encode())


def _create_parquet_writer(file: BinaryIO, stack: ExitStack) -> Callable[[polars.DataFrame], object]:
    """`stack` completes the file. Blocks are buffered, since the writer keeps the metadata of each row group."""
    blocks: list[polars.DataFrame] = []
    writer = None

    def write_row_group() -> None:
        nonlocal writer
        if blocks:
            rows = polars.concat(blocks).to_arrow()
            writer = writer or pyarrow.parquet.ParquetWriter(file, rows.schema, compression="zstd")
            writer.write_table(rows)
            blocks.clear()

    def add_block(verdicts: polars.DataFrame) -> None:
        blocks.append(verdicts)
        if sum(map(len, blocks)) >= _ROW_GROUP_SIZE:
            write_row_group()

    stack.callback(lambda: writer and writer.close())
    stack.callback(write_row_group)
    return add_block
