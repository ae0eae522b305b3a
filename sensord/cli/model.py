"""sensord model"""

import json
from pathlib import Path

import click

from sensord.api.descriptions import describe_model, format_counts, format_lesson, format_model_summary
from sensord.cli.common import (
    UNCHECKED_PATH,
    OrderedGroup,
    daemon_option,
    json_option,
    model_directory_option,
    model_option,
    send_daemon_command,
    sockets_option,
)
from sensord.errors import SensordError
from sensord.util.text import escape_unprintable, format_count
lazy from sensord.api.models import resolve_model
lazy from sensord.training.incremental import exchange, teaching
lazy from sensord.training.incremental.lessons import read_lessons


@click.group("model", cls=OrderedGroup)
def manage_model() -> None:
    """Inspect a model; undo, export or import lessons."""


@manage_model.command("show")
@model_option
@json_option
def show_model(model_directory: Path | None, as_json: bool) -> None:
    """Print a model's classes, and the key features of each."""
    model = resolve_model(model_directory)
    if as_json:
        print(json.dumps(describe_model(model)))
        return
    print(format_model_summary(model))
    width = max(map(len, model.classes))
    for name in model.classes:
        rows = f"{model.metadata.row_counts[name]:,} rows" if name in model.metadata.row_counts else "taught"
        print(f"  {name:{width}}  {rows:>14}  {', '.join(model.key_features.get(name, ()))}".rstrip())


@manage_model.command("history")
@model_directory_option(required=True)
@json_option
def list_lessons(directory: Path, as_json: bool) -> None:
    """List a model's lessons, oldest first."""
    model, lessons = resolve_model(directory), read_lessons(directory)
    if as_json:
        entries = [
            {"id": lesson.id, "time": lesson.time, "note": lesson.note, "rows": lesson.rows, "scope": lesson.scope}
            for lesson in lessons
        ]
        print(json.dumps(entries))
        return
    print(format_model_summary(model))
    for lesson in lessons:
        print(f"  {lesson.id}  {lesson.time}  {format_lesson(lesson)}  {json.dumps(lesson.note)}")


@manage_model.command("rollback")
@click.argument("lesson", default="", help="A lesson's id; else the last lesson.")
@model_directory_option()
@daemon_option
@sockets_option
def undo_lesson(lesson: str, directory: Path | None, daemon: bool, sockets: Path | None) -> None:
    """Undo a lesson."""
    if daemon == bool(directory):
        raise SensordError("give either --model DIR or --daemon")
    if not directory:
        print(send_daemon_command(sockets, "rollback", lesson=lesson), end="")
        return

    outcome = teaching.remove_lesson(directory, lesson)
    print(f"undid lesson {outcome.lesson.id} ({format_counts(outcome.lesson.rows)})")
    print(format_model_summary(outcome.model))


@manage_model.command("refresh")
@model_directory_option(required=True)
def refresh_model(directory: Path) -> None:
    """Rebuild taught.safetensors from the lessons, after an upgrade or if the file is damaged."""
    print(format_model_summary(teaching.refresh_model(directory)))


@manage_model.command("export")
@click.argument("file", type=UNCHECKED_PATH, help="The file to create.")
@model_directory_option(required=True)
@click.option("--include-site-data", is_flag=True, help="Also write verdicts on hosts and domains, notes and reasons.")
def export_lessons(file: Path, directory: Path, include_site_data: bool) -> None:
    """Write the lessons to a file, for another sensor."""
    written_count, omitted_count = exchange.export_lessons(directory, file, include_site_data)
    omitted = f"; left out {omitted_count:,} about this site's hosts or domains" if omitted_count else ""
    print(f"wrote {format_count(written_count, 'lesson')} to {file}{omitted}")


@manage_model.command("import")
@click.argument("file", type=UNCHECKED_PATH, help="A file that `model export` wrote.")
@model_directory_option(required=True)
@click.option("--dry-run", is_flag=True, help="List and check the lessons, but store none.")
@click.option("--force", is_flag=True, help="Take the lessons even if they hide a known attack.")
def import_lessons(file: Path, directory: Path, dry_run: bool, force: bool) -> None:
    """Add another sensor's lessons. Those that the model already has are skipped."""
    lessons = exchange.import_lessons(directory, file, force, dry_run)
    for lesson in lessons:
        print(escape_unprintable(f"lesson {lesson.id}: {format_lesson(lesson)}"))
    print(f"{'would import' if dry_run else 'imported'} {format_count(len(lessons), 'lesson')}")
