"""Targets that read text: other tools' logs, user-written files, and sensord's own output."""

import json
import shutil
from collections import Counter
from pathlib import Path
from random import Random
from unittest.mock import patch

import msgspec

from benchmarks.fuzz.captures import DEMO, PROTOCOLS, SMALL_CONFIG, use_profile
from benchmarks.fuzz.mutations import compress_randomly, mutate_json, mutate_text
from sensord import FlowReader, analyze
from sensord.api.inspection import inspect
from sensord.config import Config, load_config
from sensord.config import Logs as LogOptions
from sensord.detect.model import Model
from sensord.engine.engine import Engine
from sensord.inference.messages import read_messages
from sensord.inference.profile import Profile
from sensord.inference.segmentation.learner import learn_profile
from sensord.payload.signatures import Signatures
from sensord.sources.logs.followed import FollowedLogs
from sensord.training.data.manifests import is_manifest, read_entries
from sensord.training.data.table_reader import read_table
from sensord.util.resources import get_resource_directory
from tests.inference import synthetic


def mutate_lines(text: bytes, rng: Random) -> bytes:
    """Mutate a few lines, preferring the first ones, or the whole text."""
    lines = text.splitlines()
    if rng.random() < 0.3 or not lines:
        return mutate_text(text, rng)
    for line_index in {rng.randrange(min(len(lines), rng.choice((10, 1000)))) for _ in range(rng.choice((1, 3, 30)))}:
        lines[line_index] = (mutate_json if lines[line_index].startswith(b"{") else mutate_text)(lines[line_index], rng)
    return b"\n".join(lines) + b"\n"


class LogTarget:
    """conn.log and notice.log in TSV and JSON, and eve.json: analysed alone, beside packets, or followed."""

    def __init__(self, directory: Path, captures: list[Path]) -> None:
        self._directory, self._model, self._seeds = directory, Model.load(), []
        for as_json in False, True:
            analyze(DEMO, directory / "seeds", config=Config(logs=LogOptions(zeek_json=as_json)))
            for name in "conn.log", "notice.log", "eve.json":
                text = (
                    (directory / "seeds" / name).read_bytes().replace(b"Sensord::", b"X::").replace(b"SENSORD", b"ET")
                )
                self._seeds.append(text.splitlines(keepends=True))
        (directory / "packets.pcap").write_bytes(DEMO.read_bytes()[:20_000])

    def __call__(self, rng: Random) -> None:
        paths = [self._directory / f"{index}.log" for index in range(rng.randint(1, 3))]
        texts = []
        for lines in rng.choices(self._seeds, k=len(paths)):
            start = rng.randrange(8, max(len(lines) - 200, 9))
            texts.append(mutate_lines(b"".join(lines[:8] + lines[start : start + 200]), rng))
        if rng.random() < 0.15:
            return self._follow_logs(paths, texts)
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(compress_randomly(text, rng))
        paths += [self._directory / "packets.pcap"] * (rng.random() < 0.1)
        analyze(paths, self._directory / "out" if rng.random() < 0.15 else None, model=self._model, config=SMALL_CONFIG)

    def _follow_logs(self, paths: list[Path], texts: list[bytes]) -> None:
        for path in paths:
            path.write_bytes(b"")
        followed = FollowedLogs(paths, SMALL_CONFIG, Counter(), {})
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text)
        followed.poll_logs()
        followed.close()
        list(Engine(followed, self._model, SMALL_CONFIG, live=True).run())


class ProfileTarget:
    """Protocol profiles, files of signatures, and lists of messages."""

    def __init__(self, directory: Path, captures: list[Path]) -> None:
        self._directory = directory
        self._conversations = [synthetic.generate_conversations(protocol, 20) for protocol in PROTOCOLS]
        self._profiles = [
            msgspec.json.encode(learn_profile(synthetic.to_messages(conversations)).profile)
            for conversations in self._conversations
        ]
        self._signatures = (get_resource_directory("protocols") / "known.toml").read_bytes().split(b"\n\n")
        (directory / "packets.pcap").write_bytes(DEMO.read_bytes()[:20_000])

    def __call__(self, rng: Random) -> None:
        path, selected_index, mode = self._directory / "file", rng.randrange(len(self._conversations)), rng.random()
        if mode < 0.6:
            path.write_bytes(mutate_json(self._profiles[selected_index], rng))
            use_profile(Profile.load(path), self._conversations[selected_index])
        elif mode < 0.9:
            path.write_bytes(mutate_text(b"\n".join(rng.sample(self._signatures, 2)), rng))
            Signatures([path])
            config = msgspec.structs.replace(SMALL_CONFIG, signatures=(str(path),))
            FlowReader(self._directory / "packets.pcap", config=config).write(self._directory / "conn.log")
        else:
            lines = [
                {"hex": m.hex(), "to_server": side, "flow": 1} for side, m in self._conversations[selected_index][0]
            ]
            path.write_bytes(compress_randomly(mutate_lines(msgspec.json.Encoder().encode_lines(lines), rng), rng))
            read_messages(path)


class IncidentTarget:
    """A results directory, as `inspect` and `teach --from` read it."""

    def __init__(self, directory: Path, captures: list[Path]) -> None:
        self._directory = directory
        self._ids = [incident.id for incident in analyze(DEMO, directory / "seeds").incidents]
        self._lines = (directory / "seeds/incidents.jsonl").read_bytes().splitlines()

    def __call__(self, rng: Random) -> None:
        from sensord.cli import app
        from sensord.training.incremental.incident_feedback import build_incident_lesson
        from sensord.training.incremental.scopes import VerdictTerms

        results, selected_index = self._directory / "results", rng.randrange(len(self._ids))
        shutil.copytree(self._directory / "seeds", results, dirs_exist_ok=True)
        path = results / rng.choice(("incidents.jsonl",) * 6 + ("conn.log", "summary.json"))
        text = self._lines[selected_index] if path.suffix == ".jsonl" else path.read_bytes()
        path.write_bytes(mutate_lines(text[:20_000], rng) if path.suffix == ".log" else mutate_json(text, rng))
        options = ["--pcap", str(self._directory / "evidence.pcap"), *["--json"] * (rng.random() < 0.3)]
        with patch("sys.stdout"):
            app(["inspect", str(results), *options, "--", self._ids[selected_index]], standalone_mode=False)
        incident, label = inspect(results, self._ids[selected_index]).incident, rng.choice(("benign", "new"))
        with patch("sensord.training.incremental.teaching.summarise_table") as summarise:  # `models` fuzzes the fitting
            draft = build_incident_lesson(results, incident, label, VerdictTerms())
        if summarise.called:
            assert (abs(summarise.call_args.args[1].values) < float("inf")).all()
        else:
            json.dumps(draft.lesson.to_section()[0])


class TableTarget:
    """Tables of flows, manifests of captures, and the configuration."""

    def __init__(self, directory: Path, captures: list[Path]) -> None:
        self._directory = directory
        FlowReader(DEMO).write(directory / "seed.csv")
        self._table = b"".join((directory / "seed.csv").read_bytes().splitlines(keepends=True)[:20])
        self._config = (
            (DEMO.parents[1] / "systemd/sensord.toml").read_bytes().replace(b"\n# ", b"\n").split(b"\n\n")[2:]
        )
        self._config += b"[limits]\nflows = 900000\nplugin_seconds = 2.5", b'[[suppress]]\nsrc = "10.0.0.0/8"\nport = 1'

    def __call__(self, rng: Random) -> None:
        path, mode = self._directory / "file", rng.random()
        if mode < 0.5:
            table = rng.choice((self._table, b"size;kind;label\n" + b"1,5;tcp;benign\n2;udp;attack\n" * 5))
            path.write_bytes(compress_randomly(mutate_lines(table, rng), rng))
            is_manifest(path)
            read_table(path).select_labelled_rows(path, "benign")
        elif mode < 0.7:
            path.write_bytes(mutate_text(b"file,label,attacker_ips\n" + b"a.pcap,scan,10.0.0.1 ::1\n" * 3, rng))
            read_entries(path)
        else:
            path.write_bytes(mutate_text(rng.choice(self._config), rng))
            load_config(path)
