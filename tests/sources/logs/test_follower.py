"""Following a log across rotation."""

import shutil

import pytest

from sensord.sources.logs.follower import LogFollower


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_follower_starts_at_end_with_header_and_buffers_partial_lines(tmp_path):
    (path := tmp_path / "log").write_bytes(b"#fields\ta\nold\nhal")
    follower = LogFollower(path)
    assert follower.read_new_lines() == b"#fields\ta\n"
    append_bytes(path, b"f\nnext")
    assert (follower.read_new_lines(), follower.read_new_lines()) == (b"half\n", b"")


def test_rotation_loses_and_repeats_no_line(tmp_path):
    path, old = tmp_path / "log", tmp_path / "log.1"
    follower, read = LogFollower(path), []
    steps = [
        lambda: append_bytes(path, b"1\n"),
        lambda: (append_bytes(path, b"2\n"), path.rename(old)),
        path.touch,
        lambda: append_bytes(old, b"3\n"),  # the writer has not been told yet
        lambda: (append_bytes(old, b"4"), append_bytes(path, b"5\n")),
        lambda: path.write_bytes(b"6\n7\n"),  # truncated, and already longer than before
        lambda: (path.unlink(), append_bytes(path, b"8\n")),
    ]
    for step in steps:
        step()
        read += follower.read_new_lines(), follower.read_new_lines(), follower.read_new_lines()
    assert b"".join(read) == b"1\n2\n3\n4\n5\n6\n7\n8\n"


@pytest.mark.parametrize(
    ("meanwhile", "expected"),
    [
        (lambda path: None, b"#fields\ta\n23\n"),
        (lambda path: (path.rename(f"{path}.1"), append_bytes(path, b"4\n")), b"#fields\ta\n23\n4\n"),
        (lambda path: (shutil.copy(path, f"{path}.1"), path.write_bytes(b"4\n")), b"#fields\ta\n23\n4\n"),
        (lambda path: (path.unlink(), append_bytes(path, b"4\n" * 20)), b"4\n" * 20),
    ],
)
def test_follower_resumes_from_checkpoint(meanwhile, expected, tmp_path):
    (path := tmp_path / "conn.log").write_bytes(b"#fields\ta\n0\n")
    first = LogFollower(path)
    append_bytes(path, b"1\n2")
    assert first.read_new_lines() == b"#fields\ta\n1\n"
    append_bytes(path, b"3\n")
    meanwhile(path)
    second = LogFollower(path, first.checkpoint)
    assert b"".join(second.read_new_lines() for _ in range(4)) == expected
