"""Compare the meter with the output of CICFlowMeter, Zeek and Suricata, and with the Community ID vectors."""

import csv
import json
from collections import Counter
from operator import itemgetter
from statistics import fmean

import jsonschema
import pytest

from tests.packets import export_flows, parse_zeek, read_connections


def read_table(path, delimiter=","):
    return list(csv.DictReader(path.read_text().splitlines(), delimiter=delimiter))


def test_cicflowmeter_rows_are_reproduced(shared):
    compared = 0
    for oracle in sorted((shared / "oracles/cicflowmeter").glob("*.corrected.csv")):
        text, _ = export_flows(oracle.with_name(oracle.name.replace("corrected.csv", "pcap")), "csv")
        assert text.splitlines()[0] == oracle.read_text().splitlines()[0]
        actual = {(r["Src IP"], r["Src Port"], r["Timestamp"]): r for r in csv.DictReader(text.splitlines())}
        for reference in read_table(oracle):
            row = actual.pop((reference["Src IP"], reference["Src Port"], reference["Timestamp"]))
            names = set(reference) - {"Flow ID", "Src IP", "Dst IP", "Timestamp", "Label", "Bwd Seg Size Min"}
            if "ldap" in oracle.name:  # it counts the padding behind a VLAN tag
                assert row["Total Length of Fwd Packet"] in ("258", "0")
                sized = ("Length", "Size", "Bytes", "Data")
                names = {name for name in names if "Bwd" in name or not any(word in name for word in sized)}
            assert {n: float(row[n]) for n in names} == pytest.approx({n: float(reference[n]) for n in names}, 1e-9)
            compared += 1
        assert all(":" in address for address, _, _ in actual)  # it ignores IPv6
    assert compared == 62


@pytest.mark.parametrize(("edition", "column"), [("cicids2017", "cicids2017"), ("cicids2018", "cse_cic_ids2018")])
def test_column_names_match_published_datasets(edition, column, shared):
    expected = [row[column] for row in read_table(shared / "notes/cic-columns.tsv", "\t") if row[column] != "-"]
    header, row = export_flows(shared / "oracles/cicflowmeter/http-get.pcap", "csv", columns=edition)[0].splitlines()
    assert header.split(",") == expected
    assert len(row.split(",")) == len(expected)


DUPLICATED_TRACE, ONE_SIDED_TRACE = "cisco-fabric-path.pcap", "ssh-ssh.client-side-half-duplex.pcap"


@pytest.mark.parametrize("trace", [DUPLICATED_TRACE, ONE_SIDED_TRACE])
def test_zeek_counts_duplicates_and_splits_one_sided_connections(trace, shared):
    """The deliberate differences: the same packets and endpoints as Zeek's, but each connection in one row."""
    directory = shared / "oracles/zeek/conn"
    (log_name,) = (row["conn_log"] for row in read_table(directory / "manifest.tsv", "\t") if row["trace"] == trace)
    text, counts = export_flows(directory / trace, "zeek")
    actual, reference = parse_zeek(text), parse_zeek((directory / log_name).read_text())
    get_endpoints = itemgetter("id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto")
    assert set(map(get_endpoints, actual)) == set(map(get_endpoints, reference))
    actual_count, reference_count = (sum(int(row["orig_pkts"]) for row in log) for log in (actual, reference))
    assert actual_count + counts.skipped["seen twice"] == reference_count
    tcp_endpoints = [get_endpoints(row) for row in actual if row["proto"] == "tcp"]
    assert len(tcp_endpoints) == len(set(tcp_endpoints))


def test_zeek_baselines_are_matched(shared):
    directory = shared / "oracles/zeek/conn"
    ends = ["id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto"]
    compared = {
        "counts and state": [*ends, "orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes", "conn_state"],
        "history": [*ends, "history"],
        "duration and payload": [*ends, "duration", "orig_bytes", "resp_bytes"],
    }
    agreement = {name: {} for name in compared}
    for trace in read_table(directory / "manifest.tsv", "\t"):
        actual, reference = (
            read_connections(directory / trace["trace"]),
            parse_zeek((directory / trace["conn_log"]).read_text()),
        )
        outer = {uid for row in reference for uid in row.get("tunnel_parents", "").split(",")}
        reference = [
            r for r in reference if r["uid"] not in outer and r["service"] not in ("vxlan", "geneve", "gtpv1", "teredo")
        ]
        for name, columns in compared.items():
            actual_counts, expected_counts = (
                Counter(tuple(row[c] for c in columns) for row in log) for log in (actual, reference)
            )
            agreement[name][trace["trace"]] = (actual_counts & expected_counts).total() / len(reference)
    print("all traces", {name: fmean(by_trace.values()) for name, by_trace in agreement.items()})
    for by_trace in agreement.values():
        del by_trace[DUPLICATED_TRACE], by_trace[ONE_SIDED_TRACE]
    means = {name: fmean(by_trace.values()) for name, by_trace in agreement.items()}
    print("without the deliberate differences", means)
    assert min(means["counts and state"], means["duration and payload"]) >= 0.95
    assert means["history"] >= 0.90


def test_reset_states_match_zeek(shared):
    for trace in read_table(shared / "oracles/zeek/rst/expected.tsv", "\t"):
        (row,) = read_connections(shared / "oracles/zeek/rst" / trace["trace"])
        assert (row["history"], row["conn_state"]) == (trace["history"], trace["conn_state"])


def test_community_id_matches_reference_vectors(shared):
    directory = shared / "formats/community-id"
    vectors = json.loads((directory / "baseline_deflt.json").read_text())
    actual = {row["community_id"] for row in read_connections(directory / "combined.pcap.gz")}
    assert actual == {vector["communityid"] for vector in vectors}


@pytest.mark.parametrize("name", ["wikipedia", "icmp_dot1q"])
def test_eve_flows_are_valid_and_agree_with_suricata(name, shared):
    directory = shared / "oracles/suricata"
    validator = jsonschema.Draft202012Validator(json.loads((directory / "schema.json").read_text()))

    def sum_counters(text):
        counts = Counter()
        for record in map(json.loads, text.splitlines()):
            validator.validate(record)
            if record["event_type"] == "flow":
                for unit in "pkts", "bytes":
                    both = record["flow"][f"{unit}_toserver"] + record["flow"][f"{unit}_toclient"]
                    counts[record["community_id"], record["proto"], unit] += both
        return counts

    assert sum_counters(export_flows(directory / f"{name}.pcap", "eve")[0]) == sum_counters(
        (directory / f"{name}.eve.json").read_text()
    )
