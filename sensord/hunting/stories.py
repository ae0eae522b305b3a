"""The story of each compromised host: its attack stages and its rare servers in order, with their records."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.capture.addresses import to_halves
from sensord.capture.records import SECOND
from sensord.capture.times import from_datetime, to_datetime
from sensord.channels import traits
from sensord.channels.records import LOOKUP_CHANNEL
from sensord.hunting.channels import ScoredChannels, find_stage_name, is_stage_channel
from sensord.hunting.records import Row, get_server_name, read_rows
from sensord.hunting.views import Channel, File
from sensord.identity.store import normalize_server_name
from sensord.incidents.incident import Host, Incident
from sensord.schema.families import get_family
from sensord.util.text import format_count

MAX_STORIES = 20
MAX_CANDIDATES, MAX_CONTEXT_EVENTS = 40, 15  # channels of one host that are considered, and shown without a stage
# A rare server that is in no stage is shown if it is this close to the incident's start, or has this score.
CONTEXT_SECONDS_BEFORE, CONTEXT_SECONDS_AFTER, MIN_CONTEXT_SCORE = 300, 60, 0.1
MAX_CONTEXT_SAMPLES, MAX_SAMPLES = 4, 400  # of one log, for a channel without a stage and for a host
MAX_SEVERITY = 3
_COMPROMISE_TACTICS = "TA0008", "TA0010", "TA0011"  # lateral movement, exfiltration, command and control
_SERVER_COMPROMISE_STAGES = "web shell", "http tunnel"


@dataclass
class Event:
    time: datetime
    name: str  # of the stage or activity; empty for a channel that is in no incident
    texts: list[str]
    incident: Incident | None = None
    channel: Channel | None = None
    samples: dict[str, list[Row]] = field(default_factory=dict)  # by log path
    files: list[File] = field(default_factory=list)


@dataclass
class Story:
    host: Host
    incidents: list[Incident]  # in ranked order; the first shows that the host is compromised
    events: list[Event]  # in order of time
    omitted_count: int  # of its rare servers


def find_compromised_host(incident: Incident) -> str:
    """Return the address that `incident` shows to be under an attacker's control; empty if there is none."""
    if incident.severity > MAX_SEVERITY:
        return ""
    if any(stage.name in _SERVER_COMPROMISE_STAGES for stage in incident.stages):
        return incident.dst
    is_compromise = get_family(incident.family).tactic in _COMPROMISE_TACTICS and incident.direction != "inbound"
    return incident.src if is_compromise else ""


def build_stories(
    incidents: Sequence[Incident], channels: ScoredChannels, samples: Mapping[str, RecordBatch], files: Sequence[File]
) -> Iterator[Story]:
    """Yield the stories of the first MAX_STORIES compromised hosts of the ranked `incidents`."""
    first_incidents: dict[str, Incident] = {}
    for incident in incidents:
        if address := find_compromised_host(incident):
            first_incidents.setdefault(address, incident)
    clients = channels.columns.rows["orig_h"].copy()
    sample_clients = {path: batch.rows["orig_h"].copy() for path, batch in samples.items()}
    for address, first in [*first_incidents.items()][:MAX_STORIES]:
        related = [
            each for each in incidents if address in (each.src, find_compromised_host(each)) and each is not first
        ]
        own = [first, *related[:MAX_CONTEXT_EVENTS]]
        events, omitted_count = _list_channel_events(own, channels, _find_address(clients, address))
        rows = {path: batch[_find_address(sample_clients[path], address)] for path, batch in samples.items()}
        failed_logins = _list_failed_logins(rows.pop("kerberos"))
        _attach_records(events, rows, [file for file in files if file.src == address])
        events += [*_list_other_stages(own, events), *failed_logins]
        host = next((host for each in own for host in each.hosts if host.ip == address), Host(address))
        yield Story(host, own, sorted(events, key=lambda event: event.time), omitted_count)


def _find_address(addresses: np.ndarray, address: str) -> np.ndarray:
    high, low = to_halves(address)
    return np.flatnonzero((addresses["low"] == low) & (addresses["high"] == high))


def _list_channel_events(
    incidents: Sequence[Incident], channels: ScoredChannels, indices: np.ndarray
) -> tuple[list[Event], int]:
    """Return the channels among `indices` that are stages or have a rare server, and how many more are rare."""
    table, rows = channels.table, channels.columns.rows
    indices = indices[np.argsort(-rows["score"][indices], kind="stable")]
    is_rare = (rows["is_popular"][indices] == 0) & ~table["is_server_private"][indices]
    lead_times = from_datetime(incidents[0].first_seen) - rows["first_seen"][indices]
    is_near = (lead_times >= -CONTEXT_SECONDS_AFTER * SECOND) & (lead_times <= CONTEXT_SECONDS_BEFORE * SECOND)
    has_executable = table["traits"][indices] & (traits.EXECUTABLE | traits.RAW_EXECUTABLE) != 0
    is_notable = is_rare & (is_near | has_executable | (rows["score"][indices] >= MIN_CONTEXT_SCORE * SECOND))
    is_notable |= is_near & has_executable
    targets = [to_halves(address)[1] for incident in incidents for address in incident.dst_hosts]
    is_notable |= is_rare & np.isin(rows["resp_h"]["low"][indices], targets)  # another port or name of a stage's server
    is_notable &= table["kind"][indices] != LOOKUP_CHANNEL
    candidates = indices[
        (np.arange(len(indices)) < MAX_CANDIDATES) | (is_notable & (is_notable.cumsum() <= MAX_CANDIDATES))
    ]
    events, context_count, notable = dict[int, Event](), 0, {*indices[is_notable].tolist()}
    for index, row in zip(candidates.tolist(), channels.get_rows(candidates.tolist()), strict=True):
        stages = ((name, incident) for incident in incidents if (name := find_stage_name(row, incident)))
        name, incident = next(stages, ("", None))
        if name or (index in notable and context_count < MAX_CONTEXT_EVENTS):
            events[index] = Event(row.first_seen, name, [], incident, row)
            context_count += not name
    channels.add_evidence([*events])
    for event in events.values():
        assert event.channel
        event.texts = [fact.text for fact in event.channel.evidence]
    return [*events.values()], len(notable - events.keys())


def _attach_records(events: Sequence[Event], samples: Mapping[str, RecordBatch], files: Sequence[File]) -> None:
    """Give each event the `samples` and `files` of its channel."""
    by_server: dict[tuple[str, int | None], list[Event]] = {}
    for event in events:
        assert event.channel
        for address in {event.channel.dst, *event.channel.dst_hosts}:
            by_server.setdefault((address, event.channel.dst_port), []).append(event)

    def find_event(address: str, port: int | None, name: str) -> Event | None:
        """Several domains may share an address, and so may have a channel each."""
        candidates, suffix = by_server.get((address, port), []), normalize_server_name(name).split(".")[-2:]
        named = (each for each in candidates if each.channel and each.channel.server_name.split(".")[-2:] == suffix)
        return next(named, candidates[0] if candidates and suffix == [""] else None)

    addresses = [to_halves(address)[1] for address, _ in by_server]
    for path, batch in samples.items():
        for row in read_rows(batch[np.flatnonzero(np.isin(batch.rows["resp_h"]["low"], addresses))[:MAX_SAMPLES]]):
            owner = find_event(row["resp_h"], row["resp_p"], get_server_name(row))
            if owner and (owner.incident or len(owner.samples.get(path, ())) < MAX_CONTEXT_SAMPLES):
                owner.samples.setdefault(path, []).append(row)
    for file in files:
        if owner := find_event(file.dst, file.dst_port, file.name.partition("://")[2].partition("/")[0]):
            owner.files.append(file)


def _list_failed_logins(kerberos_samples: RecordBatch) -> Iterator[Event]:
    """Yield an event for each existing account for which the host has sent a wrong password."""
    for row in read_rows(kerberos_samples[:MAX_CONTEXT_SAMPLES]):
        text = f"{format_count(row['count'], 'wrong Kerberos password')} for {row['client']}, at {row['resp_h']}"
        yield Event(to_datetime(round(row["ts"] * SECOND)), "failed login", [text])


def _list_other_stages(incidents: Sequence[Incident], channel_events: Sequence[Event]) -> Iterator[Event]:
    """Yield the stages that are not among `channel_events`, and each incident that has no stages."""
    for incident in incidents:
        shown = [each.channel for each in channel_events if each.channel and each.incident is incident]
        for stage in incident.stages:
            if not any(is_stage_channel(stage, channel) for channel in shown):
                text = stage.text if stage.server in stage.text else f"{stage.server}: {stage.text}"
                yield Event(stage.time, stage.name, [text], incident)
        if not incident.stages:
            texts = [fact.text for fact in incident.evidence] or [""]
            yield Event(incident.first_seen, incident.title, [f"{incident.dst}: {texts[0]}", *texts[1:]], incident)
