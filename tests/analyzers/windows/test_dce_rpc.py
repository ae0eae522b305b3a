import struct
from uuid import UUID

import pytest

from pcaps.protocols import rpc
from sensord.analyzers.stage import AnalyzerStage
from sensord.analyzers.windows.dce_rpc import FAULT, MAX_CONTEXTS, MAX_PENDING_CALLS
from tests.analyzers.dialogues import Dialogue, collect_records
from tests.analyzers.windows import traffic
from tests.analyzers.windows.traffic import analyze_dialogue, build_call, build_exchange, select_columns


def bind_context(interface, context_id):
    request = rpc.build_bind(interface, alter=context_id > 0)[0]
    return True, request[:28] + struct.pack("<H", context_id) + request[30:]


def test_a_call_and_its_ntlm_user_are_logged():
    records = analyze_dialogue(traffic.build_rpc_dialogue())
    assert select_columns(records["dce_rpc"], "named_pipe", "endpoint", "operation", "rtt", "status") == [
        ("49667", "drsuapi", "DRSGetNCChanges", 0.001, 0)
    ]
    assert select_columns(records["ntlm"], "username", "domainname", "version", "status") == [("alice", "LAB", 2, 0)]


def test_contexts_select_interfaces_and_call_ids_match_replies():
    unlisted = rpc.Interface("00112233-4455-6677-8899-aabbccddeeff", 1)
    dialogue = [bind_context(rpc.TASKS, 0), bind_context(unlisted, 1)]
    dialogue += [(True, build_call(2, 1)[0]), (True, build_call(3, 9, context_id=1)[0])]
    dialogue += [(False, rpc.build_pdu(FAULT, 3, struct.pack("<8xI4x", 5))), (False, build_call(2, 1)[1])]
    assert select_columns(analyze_dialogue(dialogue)["dce_rpc"], "endpoint", "operation", "status") == [
        (f"unknown-{unlisted.uuid}", "unknown-9", 5),
        ("ITaskSchedulerService", "SchRpcRegisterTask", 0),
    ]


def test_big_endian_and_fragmented_requests_have_one_row():
    def build_pdu(pdu_type, flags, body):
        return True, struct.pack(">4BIHHI", 5, 0, pdu_type, flags, 0, 16 + len(body), 0, 1) + body

    bind = build_pdu(rpc.BIND, 3, struct.pack(">8xB3xHBx", 1, 0, 1) + UUID(rpc.SERVICES.uuid).bytes + bytes(24))
    fragments = [build_pdu(rpc.REQUEST, flags, struct.pack(">IHH8x", 24, 0, 12)) for flags in (1, 0, 2)]
    assert select_columns(analyze_dialogue([bind, *fragments])["dce_rpc"], "operation") == [("CreateServiceW",)]


@pytest.mark.parametrize(("challenge", "expected"), [(bytes(8), True), (b"aaaaabcd", True), (b"aaaabbbb", False)])
def test_a_weak_netlogon_challenge_is_flagged(challenge, expected):
    dialogue = [bind_context(rpc.NETLOGON, 0), *build_exchange(*build_call(2, 4, bytes(30) + challenge))]
    assert select_columns(analyze_dialogue(dialogue)["dce_rpc"], "has_weak_challenge") == [(expected,)]


def test_calls_and_contexts_beyond_the_caps_are_counted_and_logged():
    count = MAX_CONTEXTS + 1
    dialogue = [bind_context(rpc.SERVICES, number) for number in range(count)]
    dialogue += [(True, build_call(number, 12, context_id=MAX_CONTEXTS)[0]) for number in range(count)]
    records, counters = traffic.analyze_packets(traffic.build_packets(dialogue))
    assert len(records["dce_rpc"]) == count
    assert (counters["evicted_transactions"], counters["truncated_messages"]) == (count - MAX_PENDING_CALLS, 1)


def test_a_call_without_a_bind_is_counted():
    stage = AnalyzerStage()
    assert not collect_records(Dialogue(build_exchange(*build_call(2, 12))), stage)
    assert stage.get_counters()["unbound_rpc_calls"] == 1
