from tests.analyzers.windows.traffic import analyze_dialogue, build_http_dialogue, select_columns


def test_the_response_status_decides_ntlm_and_kerberos_logons():
    records = analyze_dialogue(build_http_dialogue())
    assert select_columns(records["ntlm"], "username", "server_nb_computer_name", "success") == [
        ("alice", "LAB", False)
    ]
    assert select_columns(records["kerberos"], "request_type", "service", "success") == [("AP", "HTTP/lab", True)]
    assert len(records["http"]) == 4


def test_a_logon_without_a_response_is_undecided():
    rows = analyze_dialogue(build_http_dialogue()[:3])["ntlm"]
    assert select_columns(rows, "username", "success") == [("alice", None)]
