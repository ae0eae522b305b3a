"""Extract labelled messages from the reference captures with tshark's dissectors."""

import re
import struct
import subprocess
import tempfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from benchmarks import protocols_captures
from benchmarks.protocols_fields import ADDITIONAL_PROTOCOLS, AUXILIARY_LAYERS, AUXILIARY_PROTOCOLS, TEXT_PROTOCOLS
from benchmarks.splits import read_reference_captures
from sensord.capture.inputs import CaptureInput
from sensord.capture.stats import CaptureStats
from sensord.inference.segmentation.statistics import rank_within_groups
from sensord.payload.signatures import Signatures

MAX_MESSAGES, MAX_AUXILIARY_MESSAGES, MAX_MESSAGE_BYTES = 600, 120, 700
MAX_SEGMENTS_PER_SIDE, MAX_SEGMENTS_PER_PORT, MAX_SEGMENTS_PER_CAPTURE = 32, 300, 1500
MAX_FRAMES_PER_TYPE = 20  # in one capture
KEYWORD_FIELDS = ADDITIONAL_PROTOCOLS | AUXILIARY_PROTOCOLS | AUXILIARY_LAYERS
_SKIPPED_SERVICES = "http ssl ssh quic dtls dns dhcp ntp ssdp ftp smtp imap stun modbus dnp3 s7comm"
_HEADER_NAME = re.compile(rb"(?<=\n)[A-Za-z][\w-]*(?=:)")
_LINE = re.compile(rb"[^\r\n]+")
# Without the last, tshark shows no field for the tags and lengths of ASN.1.
_SETTINGS = "-otcp.desegment_tcp_streams:FALSE", "-otcp.analyze_sequence_numbers:FALSE", "-ober.show_internals:TRUE"
_ETHERNET = 1  # a link type


def subsample_evenly(rows, count):
    """Return at most `count` evenly spaced rows, as in the samples that the peers were scored on."""
    return rows if len(rows) <= count else [rows[i * len(rows) // count] for i in range(count)]


def sample_runs(items, count, run_length=20):
    """Sample about `count` of `items` in evenly spaced runs, so that requests keep their responses."""
    runs = [items[start : start + run_length] for start in range(0, len(items), run_length)]
    return [item for run_items in subsample_evenly(runs, count // run_length) for item in run_items]


def extract_protocols():
    """Return the labelled messages of each protocol in KEYWORD_FIELDS that the reference captures contain."""
    skipped_services = list(map(Signatures().get_service_index, _SKIPPED_SERVICES.split()))
    parts = [
        _select_candidates(segments, skipped_services) for _, segments in protocols_captures.sample_reference_captures()
    ]
    messages = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        protocols_captures.write_segments(segment_capture := Path(directory, "segments.pcap"), parts)
        _write_other_frames(frame_capture := Path(directory, "frames.pcap"))
        for capture in segment_capture, frame_capture:
            for name, message in _dissect_capture(capture, has_payloads=capture == segment_capture):
                messages[name].append(message)
    return messages


def _select_candidates(segments, skipped_services):
    segments = segments[
        rank_within_groups(segments.records["conversation"] * 2 + segments.records["to_server"]) < MAX_SEGMENTS_PER_SIDE
    ]
    records = segments.records
    segments = segments[~np.isin(records["service"], skipped_services) & (records["size"] < MAX_MESSAGE_BYTES)]
    return segments[rank_within_groups(segments.records["channel"]) < MAX_SEGMENTS_PER_PORT][:MAX_SEGMENTS_PER_CAPTURE]


def _write_other_frames(path):
    """Write a sample of the reference captures' Ethernet frames that carry neither TCP nor UDP."""
    with path.open("wb") as file:
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, _ETHERNET))
        for capture in read_reference_captures():
            for frames in CaptureInput(capture.path, CaptureStats()):
                records = frames.records
                is_complete = (records["captured"] == records["length"]) & (records["link_type"] == _ETHERNET)
                records = records[is_complete & (records["length"] > 24) & (records["length"] < MAX_MESSAGE_BYTES)]
                header = frames.data[records["offset"][:, None] + np.arange(24)].astype(np.int64)
                ether_types = np.maximum(header[:, 12] << 8 | header[:, 13], 1500)
                protocols = np.select([ether_types == 0x800, ether_types == 0x86DD], [header[:, 23], header[:, 20]])
                is_selected = rank_within_groups(ether_types << 8 | protocols) < MAX_FRAMES_PER_TYPE
                for offset, size in records[is_selected & ~np.isin(protocols, (6, 17))][["offset", "length"]].tolist():
                    file.write(struct.pack("<IIII", 0, 0, size, size) + frames.data[offset : offset + size].tobytes())


def _run_tshark(capture, *options):
    return subprocess.run(["tshark", "-n", "-r", capture, *_SETTINGS, *options], check=True, capture_output=True).stdout


def _read_frames(capture):
    content, offset, frames = capture.read_bytes(), 24, []
    while offset < len(content):
        size = struct.unpack_from("<I", content, offset + 8)[0]
        frames.append(content[offset + 16 : (offset := offset + 16 + size)])
    return frames


def _dissect_capture(capture, has_payloads):
    """Yield the protocol name and the labels of a sample of the distinct messages in `capture`."""
    frames, numbers_by_content = _read_frames(capture), defaultdict(dict)
    fields = "-eframe.number", "-eframe.protocols", "-etcp.payload", "-eudp.payload"
    for line in _run_tshark(capture, "-Y", "!_ws.malformed", "-Tfields", *fields).decode().splitlines():
        number, layer_list, *payloads = line.split("\t")
        layers = layer_list.split(":")
        names = [layer for layer in layers if layer in AUXILIARY_LAYERS and "smb2" not in layers][:1]
        if has_payloads:
            scored = [layer for layer in layers if layer in ADDITIONAL_PROTOCOLS and "smb" not in layers]
            names += (scored or [layer for layer in layers if layer in AUXILIARY_PROTOCOLS])[:1]
        for name in names:
            numbers_by_content[name].setdefault("".join(payloads) or frames[int(number) - 1], number)
    names_by_number = defaultdict(list)
    for name, numbers in numbers_by_content.items():
        count = MAX_MESSAGES if name in ADDITIONAL_PROTOCOLS else MAX_AUXILIARY_MESSAGES
        for number in sample_runs(list(numbers.values()), count):
            names_by_number[number].append(name)
    pdml = _run_tshark(capture, "-Tpdml", "-Y", f"frame.number in {{{','.join(names_by_number)}}}")
    for packet in ElementTree.fromstring(pdml):
        number = packet.find(".//field[@name='frame.number']").get("show")
        for name in names_by_number[number]:
            if message := _parse_message(packet, frames[int(number) - 1], name):
                yield name, message


def _parse_message(packet, frame, name):
    """Label a packet like the core set: leaf fields for binary; all fields and header names for text."""
    type_fields, other_keyword_fields = map(str.split, (KEYWORD_FIELDS[name] or "|").split("|"))
    fields = {field.get("name"): field for field in reversed(list(packet.iter("field")))}
    transport = "tcp" if "tcp.payload" in fields else "udp"
    extent = (
        packet.find(f".//proto[@name='{name}']") if name in AUXILIARY_LAYERS else fields.get(f"{transport}.payload")
    )
    if extent is None:
        return None
    base, is_text = int(extent.get("pos")), name in TEXT_PROTOCOLS
    payload = frame[base : base + int(extent.get("size"))]
    spans, keywords = set(), {found.span() for found in _HEADER_NAME.finditer(payload) if is_text}
    for field in packet.iter("field"):
        start, size = int(field.get("pos", 0)) - base, int(field.get("size", 0))
        is_leaf = not any(child.get("hide") != "yes" and child.get("size") != "0" for child in field)
        value = field.get("unmaskedvalue") or field.get("value")
        is_visible = field.get("hide") != "yes" and not field.get("name").startswith(("tcp.", "udp."))
        if is_visible and 0 <= start < start + size <= len(payload) and value == payload[start : start + size].hex():
            if field.get("name") in type_fields + other_keyword_fields:
                keywords.add((start, start + size))
            elif is_leaf or is_text:
                spans.add((start, start + size))
    boundaries = sorted({edge for span in spans | keywords for edge in span} - {0, len(payload)})
    stream = fields.get(f"{transport}.stream")
    message = {
        "hex": payload.hex(),
        "to_server": stream is None or fields.get("ip.dst", stream).get("show") == protocols_captures.SERVER_ADDRESS,
        "flow": int.from_bytes(frame[8:12]) if stream is None else int(stream.get("show")) * 2 + (transport == "tcp"),
        "boundaries": boundaries,
        "type": next((fields[field_name].get("show") for field_name in type_fields if field_name in fields), ""),
        "keywords": sorted(keywords),
        "undissected": _find_undissected_spans(payload, boundaries) if is_text else [],
    }
    return message if boundaries else None


def _find_undissected_spans(payload, boundaries):
    """Return the fields that contain a whole line with a delimiter. tshark does not say where their parts begin."""
    lines = [line.span() for line in _LINE.finditer(payload) if not line[0].isalnum()]
    return [
        (start, end)
        for start, end in pairwise([0, *boundaries, len(payload)])
        if any(start <= line_start and line_end <= end for line_start, line_end in lines)
    ]
