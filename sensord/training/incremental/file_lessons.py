"""Lessons from files. A capture teaches the memory its channels, or the flow model its flows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from sensord.capture.stats import CaptureStats
from sensord.channels.descriptions import format_address
from sensord.channels.table import ChannelTable
from sensord.config import Config
from sensord.detect.channels import to_channel_input
from sensord.detect.metadata import HostPair, Scope
from sensord.detect.model import Model
from sensord.engine.engine import Engine
from sensord.engine.source import Source
from sensord.errors import SensordError
from sensord.incidents.finding_groups import is_infection
from sensord.incidents.incident import Incident
from sensord.schema.families import BENIGN, FAMILIES
from sensord.sources.logs.stored import StoredLogs
from sensord.sources.packets import PacketSource
from sensord.training.incremental import teaching
from sensord.training.incremental.incident_feedback import create_selector
from sensord.training.incremental.lessons import Lesson, LessonDraft
from sensord.training.incremental.scopes import list_covered_pairs, list_families
from sensord.training.inputs import TrainingInputs, is_capture
from sensord.training.prototypes.selection import ChannelSelector, ScoredChannels, UnclearChoiceError, filter_hosts

MAX_EXCUSED_PAIRS = 1024  # in a benign lesson
_CONFIDENT_SEVERITY = 2


@dataclass
class Traffic:
    """What the base model detects in the inputs of a lesson."""

    config: Config = field(default_factory=Config)
    incidents: list[Incident] = field(default_factory=list)
    flow_count: int = 0

    def extract_channels(self, sources: Sequence[Source], model: Model, weights: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the states (CHANNEL) in which the channels of `sources` are scored, and collect the incidents."""
        for source in sources:
            table = ChannelTable(
                [each.name for each in source.signatures.services], weights, self.config.limits.channels
            )
            incidents: dict[str, Incident] = {}
            for result in Engine(source, model, self.config).run():
                incidents |= {incident.id: incident for incident in result.incidents}
                self.flow_count += len(result.batch.ended_indices)
                yield from table.add_batch(to_channel_input(result.batch))
            yield from table.flush_channels()
            self.incidents += incidents.values()


def _open_sources(inputs: TrainingInputs) -> list[Source]:
    """Return a source for each capture or one for all logs, or none if the inputs are anything else."""
    if all(map(is_capture, inputs.paths)):
        return [PacketSource.from_captures(path, inputs.config) for path in inputs.paths]
    paths = [each for path in inputs.paths for each in (sorted(path.rglob("*.log*")) if path.is_dir() else [path])]
    logs = StoredLogs.from_paths(paths)
    if not logs.list_record_logs() or any(map(is_capture, paths)):
        return []
    return [logs.create_source(inputs.config, CaptureStats(), Counter())]


def build_file_lesson(directory: Path, inputs: TrainingInputs, reason: str, force: bool) -> LessonDraft:
    note = ": ".join(filter(None, (", ".join(path.name for path in inputs.paths), reason)))
    model, label = teaching.load_base_model(directory).model, inputs.get_label_class()

    def build_flow_lesson() -> LessonDraft:
        table = inputs.load_labelled_rows(model)
        return LessonDraft(teaching.summarise_table(directory, table, note), dropped=table.dropped)

    has_flows = all(map(is_capture, inputs.paths))
    is_flow_family = has_flows and label in FAMILIES and label != BENIGN and not is_infection(label)
    if not label or inputs.alerts or inputs.benign_labels or is_flow_family or not model.metadata.is_detector:
        return build_flow_lesson()
    if not (sources := _open_sources(inputs)):
        return build_flow_lesson()
    attackers, victims = inputs.parse_hosts()
    selector, traffic = create_selector(directory), Traffic(inputs.config)
    chunks = traffic.extract_channels(sources, model, selector.model.name_weights)
    scored = filter_hosts(ScoredChannels.from_chunks(selector.model, chunks), attackers, victims)
    incidents = [each for each in traffic.incidents if not each.patterns and _has_hosts(each, attackers, victims)]
    if label == BENIGN:
        draft = build_benign_lesson(selector, scored, incidents, note, force)
        if not has_flows:
            return draft
        flows, lesson = build_flow_lesson(), draft.lesson
        lesson = Lesson.from_memory(BENIGN, note, lesson.scope, lesson.patterns, flows.lesson.summaries)
        return replace(draft, lesson=lesson, dropped=flows.dropped)

    flagged_clients = scored.channels["client"][scored.margins >= selector.model.threshold]
    infected_hosts = {format_address(client) for client in np.unique(flagged_clients)}
    others = [each for each in incidents if each.severity < 4 and each.src not in infected_hosts]
    has_hosts = bool(attackers or victims)
    if has_flows and any(2 * each.flows > traffic.flow_count or (has_hosts and not infected_hosts) for each in others):
        return build_flow_lesson()
    if has_flows and not has_hosts and len(suspects := {each.src for each in others} | infected_hosts) > 1:
        hosts = ", ".join(sorted(suspects)[:10])
        raise UnclearChoiceError(f"lesson refused: it could be about several hosts; choose with --attacker: {hosts}")
    selection = selector.select_attack(scored, bool(attackers), bool(victims))
    if selection.patterns and (infected_hosts or not others or not has_flows):
        return LessonDraft(Lesson.from_memory(label, note, patterns=selection.patterns), selection.lines)
    if has_flows and (force or others or not len(scored)):
        return build_flow_lesson()
    details = "; ".join(selection.lines) or "choose a server with --victim"
    raise SensordError(f"lesson refused: no channel differs from benign traffic ({details})")


def _has_hosts(incident: Incident, attackers: Sequence[str], victims: Sequence[str]) -> bool:
    sides = (attackers, incident.src_hosts), (victims, incident.dst_hosts)
    return all(not chosen or {*chosen} & {*hosts} for chosen, hosts in sides)


def build_benign_lesson(
    selector: ChannelSelector, scored: ScoredChannels, incidents: Sequence[Incident], note: str, force: bool
) -> LessonDraft:
    """Return prototypes of the `scored` channels, and verdicts on other `incidents`: on confident ones with `force`."""
    (patterns, lines), pairs = selector.select_benign(scored, force), list[HostPair]()
    for incident in incidents:
        description, covered = f"{incident.family} from {incident.src} to {incident.dst}", []
        if force or incident.severity > _CONFIDENT_SEVERITY:
            with suppress(SensordError):  # its hosts are too many to list
                covered = [
                    HostPair(family=family) | pair
                    for pair in list_covered_pairs(incident)
                    for family in list_families(incident)
                ]
        if covered and len(pairs) + len(covered) <= MAX_EXCUSED_PAIRS:
            pairs += (pair for pair in covered if pair not in pairs)
            lines.append(f"no longer reported: {description}")
        else:
            lines.append(f"still reported, as it is confident or has many hosts: {description}")
    scope = Scope(pairs=pairs) if pairs else None
    return LessonDraft(Lesson.from_memory(BENIGN, note, scope, patterns), [*dict.fromkeys(lines)])
