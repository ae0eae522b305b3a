"""Test that services are identified by payload, regardless of port."""

import random

import pytest

from sensord.config import Config
from sensord.errors import SensordError
from tests.packets import build_conversation, parse_zeek, read_connections, save_capture


def identify_service(tmp_path, request, **options):
    (row,) = read_connections(
        save_capture(tmp_path / "x", build_conversation(request=request, reply=b"?", dport=4444)), **options
    )
    return row["service"]


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (b"GET /index.html HTTP/1.1\r\n\r\n", "http"),
        (b"SSH-2.0-Client\r\n", "ssh"),
        (bytes.fromhex("0001 0000 0006 01 03 0000 0002"), "modbus"),
        (bytes.fromhex("0001 0000 0009 01 03 0000 0002"), "-"),
        (random.Random(1).randbytes(300), "encrypted"),
        (b"a protocol of our own, in plain words, that no signature knows", "-"),
    ],
)
def test_service_is_identified_by_payload(request_, expected, tmp_path):
    assert identify_service(tmp_path, request_) == expected


def test_user_signature_file_adds_service(tmp_path):
    file = tmp_path / "own.toml"
    file.write_text('[plant]\ntcp = [{ hex = ["ca f? [1???????]"], length = { at = 3, size = 1 } }]')
    config = Config(signatures=(str(file),))
    assert identify_service(tmp_path, b"\xca\xfe\x80\x04", config=config) == "plant"
    assert identify_service(tmp_path, b"\xca\xfe\x00\x04", config=config) == "-"
    for invalid_content in '[plant]\ntcp = [{ hex = ["c"] }]', "[plant]\ntpc = []", '["a\\tb"]':
        file.write_text(invalid_content)
        with pytest.raises(SensordError, match=r"own\.toml"):
            identify_service(tmp_path, b"x", config=config)


def test_services_agree_with_zeek(shared):
    directory = shared / "oracles/zeek/conn"
    agreed = []
    for log in directory.glob("*.conn.log"):
        (trace,) = directory.glob(log.name.replace("conn.log", "pcap*"))
        actual = {
            (row["id.orig_h"], row["id.orig_p"], row["id.resp_p"]): row["service"] for row in read_connections(trace)
        }
        for row in parse_zeek(log.read_text()):
            key = row["id.orig_h"], row["id.orig_p"], row["id.resp_p"]
            if key in actual and row["service"] not in ("-", "ftp-data", "teredo"):
                agreed.append(actual[key] in row["service"].replace("_tcp", "").split(","))
    assert len(agreed) > 50
    assert sum(agreed) / len(agreed) > 0.9
