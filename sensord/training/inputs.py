"""The inputs of `train` and `teach`: labelled tables, manifests of captures, and captures with a given label."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from sensord.config import Config
from sensord.detect.model import Model
from sensord.errors import SensordError
from sensord.schema import features
from sensord.schema.families import BENIGN
from sensord.training.base_model import BaseModel, Progress, train_model
from sensord.training.data.columns import normalize_label, to_class_name
from sensord.training.data.labels import get_class_name, matches_any_pattern
from sensord.training.data.manifests import is_manifest
from sensord.training.data.sampling import SAMPLED_OUT, BlockSampler, sample_tables
from sensord.training.data.table import Table, concatenate_tables, get_column_name
from sensord.training.data.table_reader import read_table
from sensord.training.scores import ScoreCallback, compute_held_out_scores
from sensord.training.settings import Settings
lazy from sensord.training.data.alert_labels import AlertLabeller
lazy from sensord.training.data.captures import LabelledCapture, build_capture_table, infer_attack_hosts, read_manifest
lazy from sensord.training.detector import fitting

_CAPTURE_SUFFIXES = {".pcap", ".pcapng", ".cap", ".dmp"}
_MAX_LISTED_LABELS = 20


@dataclass(frozen=True)
class TrainingInputs:
    paths: Sequence[Path]
    label: str = ""  # for all rows; replaces the tables' labels
    label_column: str = ""
    attackers: Sequence[str] = ()  # in a capture, only flows from these addresses are the attack
    victims: Sequence[str] = ()
    progress: Progress = lambda step: None
    alerts: Sequence[Path] = ()  # eve.json or notice.log files whose alerts label the captures' flows
    benign_labels: Sequence[str] = ()  # further labels, or glob patterns, that mean benign
    config: Config = field(default_factory=Config)  # with which captures and logs are analysed

    def train_model(self, on_scores: ScoreCallback | None = None, **overrides: Any) -> BaseModel:
        """Train a base model. `overrides` replace the default settings for this kind of input.

        For tables, `on_scores` receives the held-out scores of a trial model.
        """
        captures = self._list_captures()
        if not captures:
            table = self._merge_tables(self.read_tables(is_sampled=True))
            if len(table) and BENIGN not in table.labels:
                raise SensordError(
                    "no row is labelled benign or normal; name the benign labels with --benign-label. "
                    f"The labels are: {_format_labels(table.labels.tolist())}"
                )
            base = train_model(table, Settings(**overrides), self.progress)
            if on_scores:
                self.progress("scoring a trial model on held-out rows")
                on_scores(compute_held_out_scores(table, Settings(**overrides)))
            return base
        return fitting.train_detector(captures, replace(fitting.SETTINGS, **overrides), self.progress)

    def load_labelled_rows(self, model: Model) -> Table:
        """Return the labelled rows, with the features of `model`."""
        if self.alerts:
            return self._load_alerted_rows(model)
        captures = self._list_captures()
        if not captures:
            return self._merge_tables(self.read_tables(model, is_sampled=True))
        model.bind(list(features.ALL))
        tables = []
        for capture in captures:
            if capture.label != BENIGN and not capture.attackers and not capture.victims:
                capture = infer_attack_hosts(capture)
                src, dst = (", ".join(hosts) or "anyone" for hosts in (capture.attackers, capture.victims))
                self.progress(f"taking the flows from {src} to {dst}; choose others with --attacker and --victim")
            keywords = model.metadata.keywords
            tables.append(build_capture_table(capture, keywords, user_confirmed=True).select_features(model.features))
            self._report_row_counts(capture.path, tables[-1])
        return self._merge_tables(tables)

    def _load_alerted_rows(self, model: Model) -> Table:
        if self.attackers or self.victims or self.benign_labels:
            raise SensordError("--labels says which flows are meant; leave out --attacker, --victim and --benign-label")
        model.bind(list(features.ALL))
        labeller, tables = AlertLabeller(self.alerts, self.get_label_class()), []
        for path in self.paths:
            table = labeller.build_table(path, model.metadata.keywords, self.config)
            tables.append(table.select_features(model.features))
            self._report_row_counts(path, tables[-1])
        if not any(map(len, tables)):
            raise SensordError(f"no alert in {self.alerts[0]} is about a flow of the capture; was it made from it?")
        return self._merge_tables(tables)

    def read_tables(self, model: Model | None = None, is_sampled: bool = False) -> list[Table]:
        """With `is_sampled`, tables that are too large together are reduced to a random sample."""
        tables: list[Table] = []
        raw_labels, sampler = set[str](), BlockSampler(self.benign_labels, not self.label) if is_sampled else None
        for path in self.paths:
            parsed = read_table(path, self.label_column, model.features if model else (), self.benign_labels, sampler)
            raw_labels.update(parsed.raw_labels)
            table = parsed.select_labelled_rows(path, self.get_label_class())
            self._report_row_counts(path, table, parsed.ignored)
            if parsed.suspicious_features and not model:
                self.progress(
                    f"warning: each of these columns alone separates benign rows from attacks, and is a feature: "
                    f"{', '.join(parsed.suspicious_features)}; remove any that is a label"
                )
            tables.append(table.select_features(model.features) if model else table)
            tables = sample_tables(tables) if is_sampled else tables
        self._check_benign_labels(raw_labels)
        if omitted_count := sum(table.dropped[SAMPLED_OUT] for table in tables):
            kept_count = sum(map(len, tables))
            self.progress(f"using a random sample of {kept_count:,} of the {kept_count + omitted_count:,} rows")
        return tables

    def _check_benign_labels(self, raw_labels: Collection[str]) -> None:
        """Reject a pattern that matches no label: a misspelling would make benign rows an attack class."""
        if self.benign_labels and self.label:
            raise SensordError("--label replaces every label, so --benign-label has no effect; give only one of them")
        for pattern in self.benign_labels:
            if not any(matches_any_pattern(label, [pattern]) for label in raw_labels):
                labels = _format_labels(sorted(filter(None, map(normalize_label, raw_labels))))
                raise SensordError(f"--benign-label {pattern!r} matches no label. The labels are: {labels or 'none'}")

    def _merge_tables(self, tables: Sequence[Table]) -> Table:
        table = concatenate_tables(tables)
        if unshared := {get_column_name(name) for each in tables for name in each.names} - set(
            map(get_column_name, table.names)
        ):
            self.progress(f"left out, as some inputs lack them: {', '.join(sorted(unshared))}")
        return table

    def _report_row_counts(self, path: Path, table: Table, ignored: Sequence[str] = ()) -> None:
        line = f"{path.name}: {len(table):,} rows"
        if dropped := +table.dropped:
            line += "; dropped: " + ", ".join(f"{count:,} {reason}" for reason, count in dropped.most_common())
        self.progress(line + (f"; not features: {', '.join(ignored)}" if ignored else ""))

    def get_label_class(self) -> str:
        if self.label and not to_class_name(self.label):
            raise SensordError(f"`{self.label}` cannot be a class's name; choose another --label")
        return to_class_name(self.label)

    def parse_hosts(self) -> list[tuple[str, ...]]:
        """Return the attackers and the victims as normalised addresses."""
        try:
            return [tuple(str(ip_address(host)) for host in side) for side in (self.attackers, self.victims)]
        except ValueError as error:
            raise SensordError(f"{error}; --attacker and --victim each take one address") from None

    def _get_capture_class(self, capture: LabelledCapture) -> str:
        return self.get_label_class() or get_class_name(capture.label, self.benign_labels)

    def _list_captures(self) -> list[LabelledCapture]:
        """Return the captures, or an empty list if the inputs are tables."""
        direct = [*filter(is_capture, self.paths)]
        manifests = [path for path in self.paths if path not in direct and is_manifest(path)]
        if (self.attackers or self.victims) and not direct:
            raise SensordError("--attacker and --victim choose among a capture's flows, and no input is a capture")
        if not direct and not manifests:
            return []
        if len(direct) + len(manifests) < len(self.paths):
            raise SensordError("tables and captures have different features; give one kind at a time")
        if direct and not self.label:
            raise SensordError(f"say what {direct[0]} shows with --label, or list the captures in a manifest")
        listed = [capture for path in manifests for capture in read_manifest(path)]
        if unnamed := [capture for capture in listed if not self._get_capture_class(capture)]:
            raise SensordError(f"the manifest gives {unnamed[0].path} no label")
        self._check_benign_labels({capture.label for capture in listed})
        hosts = self.parse_hosts()
        return [replace(capture, label=self._get_capture_class(capture), config=self.config) for capture in listed] + [
            LabelledCapture(path, self.get_label_class(), hosts[0], hosts[1], config=self.config) for path in direct
        ]


def is_capture(path: Path) -> bool:
    return bool(_CAPTURE_SUFFIXES & {suffix.lower() for suffix in path.suffixes[-2:]})


def _format_labels(labels: Sequence[str]) -> str:
    """Format the distinct `labels`, most frequent first."""
    distinct = [label for label, _ in Counter(labels).most_common()]
    omitted_count = len(distinct) - _MAX_LISTED_LABELS
    return ", ".join(distinct[:_MAX_LISTED_LABELS]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
