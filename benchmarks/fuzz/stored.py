"""Targets that read safetensors files. Most cases get a valid checksum, so that parsing goes past that check."""

import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path
from random import Random
from unittest.mock import patch

import numpy as np

from benchmarks.fuzz.captures import DEMO, SMALL_CONFIG
from benchmarks.fuzz.mutations import mutate_array, mutate_bytes, mutate_document, mutate_json, splice_bytes
from benchmarks.fuzz.texts import mutate_lines
from sensord import analyze
from sensord.capture.files import read_file
from sensord.capture.live.clock import SteadyClock
from sensord.capture.live.interfaces import LiveFrames
from sensord.capture.stats import CaptureStats
from sensord.cli import app
from sensord.daemon.state import SNAPSHOT_FILE, State
from sensord.daemon.warmup import generate_synthetic_traffic
from sensord.detect import model_files
from sensord.detect.model import Model
from sensord.detect.patterns import Pattern
from sensord.detect.soinn import Layer, Topology
from sensord.engine.engine import Engine
from sensord.engine.sink import NumberedAlert
from sensord.sinks.journal import Journal
from sensord.sources.live import LiveSource
from sensord.sources.logs.follower import Checkpoint
from sensord.storage import tensor_file
from sensord.training.base_model import BaseModel
from sensord.training.data.table import Table
from sensord.training.incremental import teaching
from sensord.training.incremental.lessons import Lesson


def mutate_tensor_file(path: Path, rng: Random) -> None:
    if rng.random() < 0.1:
        content = path.read_bytes()
        header_end = 8 + int.from_bytes(content[:8], "little")
        mutated = mutate_bytes(content[:header_end], rng, 1) + content[header_end:]
        path.write_bytes(rng.choice((mutated, mutated, mutate_bytes(content, rng, 1), splice_bytes(content, rng))))
        return
    sections = tensor_file.read_sections(path)
    header, arrays = sections[name := rng.choice([*sections])]
    mode, arrays = rng.random(), dict(arrays)
    if mode < 0.5 and arrays:
        key = rng.choice(sorted(arrays))
        if key == "shapes" and mode < 0.4:
            shapes = mutate_array(np.frombuffer(zlib.decompress(arrays[key].tobytes()), np.float32), rng)
            arrays[key] = np.frombuffer(zlib.compress(shapes.tobytes(), 1), np.uint8)
        else:
            arrays[key] = mutate_array(arrays[key], rng)
        if rng.random() < 0.05:
            del arrays[key]
    elif mode < 0.6 and header.get("known"):
        entry = rng.choice(header["known"])
        entry["profile"] = mutate_json(entry["profile"].encode(), rng).decode(errors="replace")
    else:
        header = mutate_document(header, rng)
    sections[name] = header, arrays
    if rng.random() < 0.02:
        del sections[name]
    tensor_file.write_sections(path, sections)


class ModelTarget:
    """Mutate a model directory (trees or SOINN, with lessons), then show it, teach it and analyse a capture with it."""

    def __init__(self, directory: Path, captures: list[Path]) -> None:
        self._directory = directory
        bundled = BaseModel.load(model_files.BUNDLED_DIRECTORY)
        random = np.random.default_rng(0)
        model, summaries = bundled.model, bundled.summaries
        retained = np.concatenate(
            [np.flatnonzero(summaries.labels == label)[:4] for label in np.unique(summaries.labels)]
        )
        summaries = replace(
            summaries,
            labels=summaries.labels[retained],
            counts=summaries.counts[retained],
            statistics=summaries.statistics[retained],
        )
        fast_settings = model.metadata.stored_settings | {"replayed": 200, "tune_encoder": False}
        model = model.replace_metadata(stored_settings=fast_settings)
        latent_size, classes = len(model.encoder.latent_bias), len(model.classes)
        nodes = Layer(random.random((classes, latent_size), np.float32), np.arange(classes, dtype=np.int32))
        soinn = model.replace_metadata(stored_settings=fast_settings | {"method": "soinn"})
        soinn = replace(soinn, classifier=Topology(nodes, Layer.create_empty(latent_size + classes)))
        self._table = Table(model.features, random.random((20, len(model.features))), np.full(20, "new"))
        for name, variant in ("trees", model), ("soinn", soinn):
            BaseModel(variant, summaries).save(directory / name)
            teaching.add_lesson(directory / name, self._table, force=True)
            scope = {"src": "10.0.0.1", "port": 1, "families": ["new"]}
            patterns = [Pattern({"http": 1.0, "uri_length": 9.0}, {"user_agent": 7})]
            teaching.store_lessons(directory / name, [Lesson.from_memory("new", "", scope, patterns)])

    def __call__(self, rng: Random) -> None:
        directory = self._directory / "model"
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(self._directory / rng.choice(("trees", "trees", "soinn")), directory)
        name = rng.choice((*[model_files.TAUGHT_FILE] * 2, model_files.BASE_FILE, model_files.LESSONS_FILE))
        mutate_tensor_file(directory / name, rng)
        with patch("sys.stdout") as terminal:
            for command in "show", "history":
                app(["model", command, "--model", str(directory)], standalone_mode=False)
        assert all(call.args[0].strip("\n").isprintable() for call in terminal.write.call_args_list)
        if name != model_files.TAUGHT_FILE:
            teaching.add_lesson(directory, replace(self._table, labels=np.full(20, "newer")))
        analyze(DEMO, model=directory, config=SMALL_CONFIG)


class DaemonStateTarget:
    """Mutate a daemon's state files. The daemon must start from them and continue."""

    def __init__(self, directory: Path, captures: list[Path]) -> None:
        self._directory, self._model = directory, Model.load()
        (frames,) = read_file(DEMO, CaptureStats(), 1 << 24)
        now = int(frames.records["time"][-1])
        self._clock = SteadyClock(lambda: 1000 * now, lambda: 0)
        demo = LiveFrames(frames.data, frames.records, now, np.zeros(len(frames), np.int32))
        self._batches = [demo, *generate_synthetic_traffic(now)]
        (seeds := directory / "seeds").mkdir()
        engine, journal = self._create_engine(self._batches), Journal(seeds, 1 << 24, 1, 0, bool)
        engine.protocols.is_blocking = True
        self._run_engine(engine, journal)
        engine.protocols.finish_learning()
        State(seeds).save_engine(engine, journal.sequence, {"eve.json": Checkpoint(1, "0a")}, wait=True)

    def __call__(self, rng: Random) -> None:
        shutil.copytree(self._directory / "seeds", directory := self._directory / "state", dirs_exist_ok=True)
        path = directory / rng.choice((SNAPSHOT_FILE,) * 6 + ("eve.json", "incidents.jsonl"))
        if path.name == SNAPSHOT_FILE:
            mutate_tensor_file(path, rng)
        else:
            path.write_bytes(mutate_lines(path.read_bytes(), rng))
        engine, state = self._create_engine(self._batches[:2]), State(directory)
        journal = Journal(directory, 1 << 24, state.stream, state.sequence, bool)
        state.restore_engine(engine, journal.read_revisions())
        self._run_engine(engine, journal)
        journal.read_records_after(0, 500)
        journal.close()
        json.dumps(engine.get_summary())
        state.save_engine(engine, journal.sequence, {"eve.json": Checkpoint(1, "0a")}, wait=True)

    def _create_engine(self, batches: list[LiveFrames]) -> Engine:
        return Engine(LiveSource(batches, SMALL_CONFIG, self._clock), self._model, SMALL_CONFIG, live=True)

    @staticmethod
    def _run_engine(engine: Engine, journal: Journal) -> None:
        incidents = [*journal.read_open_incidents().values()]
        incidents += [incident for result in engine.run() for incident in result.incidents]
        incidents += engine.publish_pending_revisions()
        numbered = enumerate(incidents, journal.sequence + 1)
        journal.append_alerts([NumberedAlert(incident, sequence, "sensor") for sequence, incident in numbered])
