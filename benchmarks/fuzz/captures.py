"""Targets that read packet bytes."""

import io
from contextlib import suppress
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.fuzz.mutations import compress_randomly, mutate_bytes, mutate_text, splice_bytes
from sensord import FlowReader, analyze
from sensord.capture.containers import ContainerParser
from sensord.capture.inputs import CaptureInput
from sensord.capture.stats import DeferredCaptureStats
from sensord.config import Config, Limits
from sensord.detect.model import Model
from sensord.errors import SensordError
from sensord.inference.display import format_protocol
from sensord.inference.export import rules, wireshark
from sensord.inference.profile import Profile
from sensord.inference.segmentation.learner import learn_profile
from sensord.inference.validation import ProfileValidator
from tests import packets
from tests.inference import synthetic

DEMO = Path(__file__).parents[2] / "pcaps/demo.pcap"
SMALL_CONFIG = Config(limits=Limits(flows=64, active_flows=16, context_windows=256))  # so that eviction is fuzzed too
PROTOCOLS = synthetic.Beacon(), synthetic.LittleBeacon(), synthetic.Locker(), synthetic.Key()
_SEED_BYTES = 40_000


def _build_seeds(captures: list[Path]) -> list[bytes]:
    """Return prefixes of `captures`, and synthetic TCP, fragments and ICMP errors in each link type and container."""
    datagrams = []
    for src, dst in ("10.0.0.1", "10.0.0.2"), ("fd00::1", "fd00::2"):
        datagrams += [packet.build_datagram() for packet in packets.build_conversation(src=src, dst=dst)]
        udp = packets.Packet(0, src, dst, protocol=17, payload=bytes(40)).build_transport()
        for offset, more in (3, 0), (0, 1):
            chunk = udp[8 * offset :][:24]
            if ":" in src:
                datagrams.append(
                    packets.build_ip(src, dst, 44, bytes([17, 0, 0, offset << 3 | more, 0, 0, 0, 1]) + chunk)
                )
            else:
                datagrams.append(packets.build_ip(src, dst, 17, chunk, more << 13 | offset))
        datagrams.append(packets.build_ip(dst, src, 58 if ":" in src else 1, b"\3" + bytes(7) + datagrams[-3]))
    seeds = [path.read_bytes()[:_SEED_BYTES] for path in (DEMO, *captures)]
    for index, (link_type, wrap) in enumerate(packets.LINK_ENCODERS.values()):
        frames = [(packets.START + 1000 * position, wrap(datagram)) for position, datagram in enumerate(datagrams)]
        seeds += [
            container(frames, link_type, "<>"[index % 2], index % 3 == 0)
            for container in (packets.build_pcap, packets.build_pcapng)
        ]
    return seeds


def _split_frames(content: bytes) -> list[tuple[int, bytes, int]]:
    """Return the timestamp, bytes and link type of each frame in `content`."""
    records = ContainerParser().split_frames(np.frombuffer(bytearray(content), np.uint8))[0].records
    return [(time, content[offset : offset + size], link_type) for time, offset, size, _, link_type in records.tolist()]


class ContainerTarget:
    """Check that every frame lies within its buffer, and that the frames are independent of the block size."""

    def __init__(self, directory: Path, captures: list[Path]) -> None:
        self._directory, self._seeds = directory, _build_seeds(captures)

    def __call__(self, rng: Random) -> None:
        paths = [self._directory / f"{index}.pcap" for index in range(rng.choice((1, 1, 1, 3)))]
        for path in paths:
            content = b"".join(rng.choices(self._seeds, k=rng.choice((1, 1, 2))))
            start = rng.choice((200, len(content)))
            content = mutate_bytes(content[:start], rng) + content[start:]
            path.write_bytes(compress_randomly(splice_bytes(content, rng) if rng.random() < 0.2 else content, rng))
        large_blocks = self._read_frames(paths, 1 << 18)
        small_blocks = self._read_frames(paths, rng.randrange(24, 5000))
        is_plain = all(path.read_bytes()[:1] not in b"\x1f\xfdB" for path in paths)
        assert (
            sorted(large_blocks) == sorted(small_blocks) or not is_plain
        )  # a decompressor drops its last block on an error

    @staticmethod
    def _read_frames(paths: list[Path], block_bytes: int) -> list[tuple[int, bytes]]:
        read = []
        for frames in CaptureInput(paths, DeferredCaptureStats(), block_bytes):
            for time, offset, captured, length, _ in frames.records.tolist():
                assert time >= 0 and 0 <= offset <= offset + captured <= len(frames.data) and captured <= length
                read.append((time, frames.data[offset : offset + captured].tobytes()))
        return read


class DecoderTarget:
    """Mutate headers in a valid container. Every packet must be in a flow or counted as skipped."""

    def __init__(self, directory: Path, captures: list[Path]) -> None:
        self._path, self._seeds = directory / "case.pcap", [*filter(None, map(_split_frames, _build_seeds(captures)))]
        self._link_types = sorted({frames[0][2] for frames in self._seeds})

    def __call__(self, rng: Random) -> None:
        self._path.write_bytes(b"".join(self._mutate_frames(seed, rng) for seed in rng.choices(self._seeds, k=12)))
        bpf_filter = rng.choice(("", "", "", "port 53 or ip6", "vlan and tcp[20:4] > 5"))
        reader = FlowReader(self._path, bpf_filter, config=SMALL_CONFIG)
        in_flows = sum((frame["Total Fwd Packet"] + frame["Total Bwd packets"]).sum() for frame in reader)
        assert in_flows + reader.counts.skipped.total() == reader.counts.packets
        reader.write_to(io.BytesIO(), rng.choice(("csv", "zeek", "eve")))

    def _mutate_frames(self, seed: list[tuple[int, bytes, int]], rng: Random) -> bytes:
        frames = []
        for time, frame, _ in seed:
            if rng.random() < 0.5:
                frame = mutate_bytes(frame[:120], rng, rng.randint(1, 4)) + frame[120:]
            if rng.random() < 0.1:
                frame = splice_bytes(frame, rng)
            frames.append((rng.randrange(2**51) if rng.random() < 0.01 else time % 2**51, frame))
        return packets.build_pcap(frames, rng.choice(self._link_types) if rng.random() < 0.1 else seed[0][2])


class PayloadTarget:
    """Mutate payloads in valid packets, for the whole engine or directly for the learner and its exports."""

    def __init__(self, directory: Path, captures: list[Path]) -> None:
        self._directory, self._model = directory, Model.load()
        self._seeds = [*filter(None, map(_split_frames, _build_seeds(captures)[: 1 + len(captures)]))]

    def __call__(self, rng: Random) -> None:
        path, mode = self._directory / "case.pcap", rng.randrange(4)
        if mode == 0:
            return self._learn_protocol(self._generate_conversations(rng), rng)
        if mode == 1:
            frames = synthetic.build_packets(self._generate_conversations(rng), 7000, tcp=rng.random() < 0.5)
            synthetic.write_capture(path, frames, gap=rng.choice((0.02, 1)))
        else:
            path.write_bytes(b"".join(self._mutate_payloads(seed, rng) for seed in rng.choices(self._seeds, k=4)))
        out = self._directory / "out" if rng.random() < 0.1 else None
        summary = analyze(path, out, model=self._model, config=SMALL_CONFIG).summary
        assert "the learner failed" not in summary["protocols"]["put_off"]

    @staticmethod
    def _mutate_payloads(seed: list[tuple[int, bytes, int]], rng: Random) -> bytes:
        frames = [(time % 2**51, frame[:42] + mutate_bytes(frame[42:], rng)) for time, frame, _ in seed]
        return packets.build_pcap(frames, seed[0][2])

    def _generate_conversations(self, rng: Random) -> list[list[tuple[bool, bytes]]]:
        """Return conversations of a synthetic protocol, or with payloads taken from a seed capture."""
        conversations = synthetic.generate_conversations(rng.choice(PROTOCOLS), rng.randint(2, 50), rng.randrange(1000))
        if rng.random() < 0.4:
            payloads = [frame[rng.choice((42, 54, 66)) :] for _, frame, _ in rng.choice(self._seeds)]
            payloads = payloads[: rng.choice((1, 3, len(payloads)))]
            conversations = [
                [(side, rng.choice(payloads)[:300]) for side, _ in conversation] for conversation in conversations
            ]
        fraction = rng.choice((0.005, 0.1, 1))

        def mutate_message(message: bytes) -> bytes:
            return mutate_text(message, rng)[:65_000] if rng.random() < fraction else message  # it must fit a packet

        return [[(side, mutate_message(message)) for side, message in conversation] for conversation in conversations]

    def _learn_protocol(self, conversations: list[list[tuple[bool, bytes]]], rng: Random) -> None:
        learned = learn_profile(synthetic.to_messages(conversations))
        learned.add_conversation()
        list(format_protocol(learned)), list(learned.iter_segmented_messages())
        learned.profile.save(self._directory / "profile.json")
        try:
            profile = Profile.load(self._directory / "profile.json")
        except SensordError as error:
            raise AssertionError("Profile.load rejected a learned profile") from error
        use_profile(profile, self._generate_conversations(rng))


def use_profile(profile: Profile, conversations: list[list[tuple[bool, bytes]]]) -> None:
    checker, messages = ProfileValidator(profile), synthetic.to_messages(conversations)
    checker.validate_payloads(messages), checker.compute_likelihoods(messages)
    wireshark.generate_dissector(profile)
    with suppress(SensordError):
        rules.generate_suricata_rules(profile)
