"""A target for each registered analyzer: mutated dialogues, with segments split, reordered and lost."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice, pairwise
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.fuzz.mutations import mutate_bytes, splice_bytes
from benchmarks.fuzz.segments import SegmentGenerator, pack_seeds
from sensord.analyzers.analyzer import EITHER, SERVER, Analyzer, Signature
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.link import LinkAnalyzer
from sensord.analyzers.stage import AnalyzerStage
from sensord.capture.decoder import Decoder
from sensord.capture.inputs import CaptureInput
from sensord.capture.records import FRAME, TCP, UDP, Frames, Packets
from sensord.capture.stats import DeferredCaptureStats
from sensord.config import Config, Limits
from sensord.errors import SensordError
from sensord.flows.records import CONNECTION_END, FLOW, PAYLOAD_SEGMENT, Flows
from sensord.identity.store import IdentityStore
from tests.analyzers.dialogues import (
    DIALOGUES,
    Dialogue,
    build_quic_frames,
    count_overflow_bytes,
    encrypt_quic_dialogue,
)
from tests.analyzers.windows import traffic
from tests.packets import LINK_ENCODERS, MACS, Packet

DEMO = Path(__file__).parents[2] / "pcaps/demo.pcap"
MAX_SEEDS_PER_CAPTURE, MAX_MESSAGES, MAX_SEED_PACKETS = 5, 40, 2000
EVENTS_PER_CASE = 200_000  # so that the Python code that runs once per batch is negligible
BATCHES_PER_CASE, CONVERTED_ROWS = 8, 4  # the rows of each batch that are also converted to Python values
# The default pools of all analyzers reserve more address space than the fuzzer allows.
CONFIG = Config(limits=Limits(analyzer_mb=64, identity_mb=1))
SMALL_LIMITS = Limits(analyzer_mb=1)  # for every other case, so that the heap and the pools fill up


def _generate_dialogues() -> list[Dialogue]:
    windows_builders = (
        traffic.build_kerberos_dialogue,
        traffic.build_rpc_dialogue,
        traffic.build_smb1_dialogue,
        traffic.build_smb2_dialogue,
    )
    netbios_name = b" " + b"EB" * 15 + b"AA\0"
    netbios_datagram = b"\x11\2\0\1" + bytes([10, 0, 0, 1]) + b"\0\x8a\0\x44\0\0" + netbios_name * 2
    return [
        *DIALOGUES.values(),
        *(Dialogue(build_messages()) for build_messages in windows_builders),
        Dialogue([(True, netbios_datagram)], UDP, 138),
    ]


@cache
def read_dialogues(path: Path) -> list[Dialogue]:
    """Return the first payloads of each TCP or UDP connection in the first batch of the capture at `path`."""
    stats, dialogues = DeferredCaptureStats(), {}
    packets = next(iter(Decoder(stats).decode_batches(CaptureInput(path, stats))))
    fields = ["src", "src_port", "dst", "dst_port", "protocol", "payload_offset", "payload_captured"]
    for src, src_port, dst, dst_port, protocol, offset, length in packets.records[:MAX_SEED_PACKETS][fields].tolist():
        if protocol in (TCP, UDP):
            key = protocol, frozenset([(src, src_port), (dst, dst_port)])
            client, dialogue = dialogues.setdefault(key, ((src, src_port), Dialogue([], protocol, dst_port)))
            if length > 0 and len(dialogue.messages) < MAX_MESSAGES:
                payload = packets.frames.data[offset : offset + length].tobytes()
                dialogue.messages.append((client == (src, src_port), payload))
    return [dialogue for _, dialogue in dialogues.values()]


def matches_signature(dialogue: Dialogue, signature: Signature) -> bool:
    if dialogue.protocol != signature.transport or (signature.ports and dialogue.port not in signature.ports):
        return False
    return any(
        re.match(signature.pattern, payload, re.DOTALL)
        for is_client, payload in dialogue.messages[:6]
        if signature.sender == EITHER or is_client != (signature.sender == SERVER)
    )


@cache
def _create_generator(event_count: int) -> SegmentGenerator:
    return SegmentGenerator(event_count)


class _TimedTarget:
    """Counts inputs and rows, and the CPU time of each part of a case."""

    def __init__(self) -> None:
        self._seconds, self._counts, self._case_count = Counter[str](), Counter[str](), 0

    def format_progress(self) -> str:
        """The first case, which loads or compiles the kernels, is not in the times."""
        seconds = ", ".join(f"{name} {value:.1f} s" for name, value in self._seconds.items())
        return f"; {seconds}; " + ", ".join(f"{count:,} {name}" for name, count in self._counts.items())

    def _start_case(self) -> SegmentGenerator:
        self._case_count += 1
        return _create_generator(EVENTS_PER_CASE)

    def _time_call[T](self, name: str, function: Callable[..., T], *arguments: object) -> T:
        started = time.thread_time()
        result = function(*arguments)
        self._seconds[name] += (time.thread_time() - started) * (self._case_count > 1)  # type: ignore[assignment]
        return result

    def _consume_records(self, records: dict[str, RecordBatch], store: IdentityStore, random: Random) -> None:
        self._time_call("identity", store.add_records, records)
        for batch in records.values():
            self._counts["rows"] += len(batch)
            batch[random.randrange(len(batch)) :][:CONVERTED_ROWS].to_dicts()


class AnalyzerTarget(_TimedTarget):
    """Each case has dialogues for each of `analyzers`, and so also covers hand-overs between them.

    Seeds are the generated dialogues, and the connections in the demo and `captures`, that match a signature.
    """

    def __init__(self, analyzers: Sequence[Analyzer], _directory: Path, captures: list[Path]) -> None:
        super().__init__()
        self._analyzers = [
            analyzer._replace(kernel=partial(self._time_call, f"{analyzer.name} kernel", analyzer.kernel))
            for analyzer in analyzers
        ]
        self._ports = [port for analyzer in analyzers for item in analyzer.signatures for port in item.ports]
        sources, self._dialogues = [_generate_dialogues(), *map(read_dialogues, [DEMO, *captures])], []
        for analyzer in analyzers:
            seeds = [
                seed
                for index, dialogues in enumerate(sources)
                for seed in islice(_select_dialogues(dialogues, analyzer), MAX_SEEDS_PER_CAPTURE if index else None)
            ]
            if not seeds:
                raise ValueError(f"no dialogue matches a signature of {analyzer.name}; add one to DIALOGUES")
            self._dialogues += seeds
        self._seeds = pack_seeds(self._dialogues)
        self._counts["seeds"] = len(self._dialogues)

    def __call__(self, random: Random) -> None:
        generator, seeds = self._start_case(), self._seeds
        if [analyzer.name for analyzer in self._analyzers] == ["quic"]:
            seeds = pack_seeds(self._dialogues + [_mutate_quic_frames(random) for _ in range(100)])
        arguments = seeds, self._ports, random.getrandbits(63)
        (events, packets, data), dialogue_count = self._time_call("generator", generator.generate_segments, *arguments)
        self._counts["dialogues"] += dialogue_count
        stage, store, row_count = (
            AnalyzerStage(random.choice((CONFIG.limits, SMALL_LIMITS)), self._analyzers),
            IdentityStore(CONFIG),
            self._counts["rows"],
        )
        batch = Packets(Frames(data, np.empty(0, FRAME)), packets, 0)
        for start, end in pairwise([0, *sorted(random.sample(range(len(events)), BATCHES_PER_CASE - 1)), len(events)]):
            flows = Flows(np.empty(0, FLOW), np.empty(0, PAYLOAD_SEGMENT), batch, 0, events[start:end])
            self._consume_records(self._time_call("whole stage", stage.analyze_batch, flows), store, random)
        self._counts["failed allocations"] += stage.get_counters()["failed_allocations"]
        assert stage.heap_bytes == count_overflow_bytes(stage), "the heap leaks"
        assert len(self._seconds) >= 3 + len(self._analyzers), "an analyzer was not reached"
        if self._counts["rows"] == row_count and any(analyzer.record_types for analyzer in self._analyzers):
            raise SensordError("no dialogue produced a record")


class LinkTarget(_TimedTarget):
    """Mutated and truncated ARP and IP frames, for each link type."""

    def __init__(self, _directory: Path, _captures: list[Path]) -> None:
        super().__init__()

    def __call__(self, random: Random) -> None:
        link_type, wrap = random.choice([*LINK_ENCODERS.values()])
        arp = MACS + bytes.fromhex("0806 0001 0800 0604 0001") + random.randbytes(20)
        frames = arp, wrap(Packet(0).build_datagram()), wrap(Packet(0, "fd00::1", "fd00::2").build_datagram())
        arguments = pack_seeds([Dialogue([(True, frame) for frame in frames] * 8, UDP)]), [], random.getrandbits(63)
        (events, packets, data), _ = self._time_call("generator", self._start_case().generate_segments, *arguments)
        indices = np.flatnonzero(events["packet_index"] != CONNECTION_END)
        records = np.empty(len(indices), FRAME)
        for name, source in (
            ("offset", "payload_offset"),
            ("captured", "payload_captured"),
            ("length", "payload_length"),
        ):
            records[name] = packets[source][indices]
        records["time"], records["link_type"] = packets["time"][0] + 100 * indices, link_type
        self._counts["frames"] += len(records)
        analyzer, store = LinkAnalyzer(), IdentityStore(CONFIG)
        for batch in Decoder(DeferredCaptureStats()).decode_batches([Frames(data, records)]):
            self._consume_records(self._time_call("link analyzer", analyzer.analyze_packets, batch), store, random)


def _select_dialogues(dialogues: list[Dialogue], analyzer: Analyzer) -> Iterator[Dialogue]:
    return filter(lambda dialogue: any(matches_signature(dialogue, item) for item in analyzer.signatures), dialogues)


def _mutate_quic_frames(random: Random) -> Dialogue:
    """Return a handshake whose frames were mutated before encryption, so that they are parsed."""
    mutate = random.choice((splice_bytes, partial(mutate_bytes, patches=random.randint(1, 4))))
    return encrypt_quic_dialogue([(is_client, mutate(frames, random)) for is_client, frames in build_quic_frames()])
