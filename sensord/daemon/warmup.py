"""Load the kernels before capture starts, and keep the compiler's memory out of the running daemon."""

import gc
import io
import os
import random
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from sensord import jit
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.registry import RECORD_TYPES
from sensord.analyzers.warmup import load_analyzer_kernels
from sensord.capture.live.interfaces import LiveFrames, LiveInput
from sensord.capture.records import FRAME, SECOND, UDP
from sensord.config import Config, Limits, Suppression
from sensord.detect.model import Model
from sensord.engine.engine import Engine
from sensord.flows.records import FLOW
from sensord.formats.eve.flows import build_flow_layout
from sensord.formats.zeek.application_logs import ApplicationLog
from sensord.identity.observations import find_home_addresses
from sensord.identity.store import IdentityStore, Period
from sensord.incidents.alerts import SuppressionRules
from sensord.incidents.feature_evidence import compute_statistics
from sensord.sinks.live_hosts import add_senders
from sensord.sources.live import LiveSource
from sensord.sources.logs.readers import load_reader_kernels
from sensord.util.resident_memory import limit_heap_fragmentation, release_free_memory, release_library_pages

_RAW_IP = 101
_GC_THRESHOLD = 50_000  # net allocations of container objects
_MIN_MAPPED_BYTES = 1 << 20


def load_kernels(config: Config, model: Model, live_input: LiveInput) -> None:
    """Run an engine once. On the first start, also learn two synthetic protocols, then re-execute the program."""
    limit_heap_fragmentation(_MIN_MAPPED_BYTES)
    marker_path = jit.get_marker_path("sensord.daemon.service")
    if config.capture.follow:
        marker_path = marker_path.with_name(f"{marker_path.name}.logs")
        load_reader_kernels()
    capture, limits = (
        replace(config.capture, filter=""),
        Limits(flows=1024, active_flows=512, context_windows=1024, channels=64),
    )
    (data, records, taps), _ = live_input.sockets.read()
    now = live_input.clock.now()
    batches = [
        LiveFrames(data, records, now, taps),
        _build_dns_frames(now),
        *(() if marker_path.exists() else generate_synthetic_traffic(now)),
    ]
    small_config = replace(config, capture=capture, limits=limits)
    load_analyzer_kernels(limits)
    engine = Engine(LiveSource(batches, small_config, live_input.clock), model, small_config, live=True)
    engine.protocols.is_blocking = True
    layout = build_flow_layout(engine.source.signatures.services, with_detection=True)
    _load_record_kernels(small_config)
    _load_incident_kernels()
    for result in engine.run():
        layout.render_records(result.batch.connections)
    engine.protocols.finish_learning()
    engine.detectors.restore_states(engine.detectors.save_states())
    engine.reload(model, config)
    if not marker_path.exists():
        marker_path.touch()
        if jit.has_compiled():
            with suppress(OSError):  # re-executing only saves memory
                os.execve(sys.executable, sys.orig_argv, os.environ | {"SENSORD_CACHE": str(marker_path.parent)})
    del engine
    gc.collect()
    gc.freeze()  # later collections skip the libraries' objects, so they can be frequent
    gc.set_threshold(_GC_THRESHOLD)
    release_free_memory()
    release_library_pages()


def _load_incident_kernels() -> None:
    """Call the kernels that only an incident needs."""
    compute_statistics(np.zeros((1, 1), np.float32))
    SuppressionRules([Suppression(port=1)]).matches_rule("127.0.0.2", "127.0.0.1", 1, "", 0, (), ())


def _load_record_kernels(config: Config) -> None:
    """Pass one DNS record through the identity tables and the renderer."""
    columns = {"ts": 1, "id.orig_h": "127.0.0.2", "id.resp_h": "127.0.0.1", "query": "a.test", "answers": ["127.0.0.3"]}
    batch, store = RecordBatch.from_dicts(RECORD_TYPES["dns"], [columns]), IdentityStore(config)
    store.add_records({"dns": batch})
    add_senders(store.host_attributes, np.empty(0, FLOW), np.empty(0, np.int64), store)
    store.host_attributes.hash_values(batch.rows["orig_h"].copy())
    store.get_server_name("127.0.0.3", Period(0, 0))
    store.recent_records["dns"].find_records(np.zeros((1, 4), np.int64))
    find_home_addresses(store.home_networks, batch.rows["orig_h"])
    batch.get_distinct_values("query")
    ApplicationLog(io.BytesIO(), batch.record_type).write(batch)


def _build_dns_frames(time: int) -> LiveFrames:
    """Return one DNS query, which is never transmitted. Its record exercises reassembly and row collection."""
    query = struct.pack(">6H", 1, 0x100, 1, 0, 0, 0) + b"\x04test\x00" + struct.pack(">2H", 1, 1)
    data = bytearray(_build_datagram(bytes([127, 0, 0, 2, 127, 0, 0, 1]), 40000, 53, query))
    frames = np.array([(time, 0, len(data), len(data), _RAW_IP)], FRAME)
    return LiveFrames(np.frombuffer(data, np.uint8), frames, 0, np.zeros(1, np.int32))


def _build_datagram(hosts: bytes, src_port: int, dst_port: int, payload: bytes) -> bytes:
    size = 8 + len(payload)
    return struct.pack(">BxH5xB2x8s3H2x", 0x45, 20 + size, UDP, hosts, src_port, dst_port, size) + payload


def generate_synthetic_traffic(start: int) -> Iterator[LiveFrames]:
    """Yield frames of a text protocol and a binary one, from the time `start`. They are never transmitted."""
    rng = random.Random(0)
    for second in range(6):
        data, frames = bytearray(), []
        for number in range(200):
            word = "".join(rng.choices("abcdefghij", k=rng.randint(3, 12))).encode()
            text, binary = b"LOAD %d %s\r\n" % (number, word), struct.pack(">HHH", 0xA1B2, number, len(word)) + word
            payload, port = (text, 7001) if number % 2 else (binary, 7002)
            size, hosts = 8 + len(payload), bytes([127, 0, 0, 2 + number % 20, 127, 0, 0, 1])
            frames.append((start + second * SECOND + number, len(data), 20 + size, 20 + size, _RAW_IP))
            data += _build_datagram(hosts, 40000 + second, port, payload)
        yield LiveFrames(np.frombuffer(data, np.uint8), np.array(frames, FRAME), 0, np.zeros(len(frames), np.int32))
