"""Describe an activity as a finding. Of a request's text, only the redacted URL is cited."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sensord.capture.addresses import to_address
from sensord.capture.records import TCP
from sensord.detect.findings import Fact, Finding
from sensord.detect.web.activities import IDLE_TIMEOUT
from sensord.detect.web.model import SYNTAX_KINDS
from sensord.detect.web.scoring import PARTS
from sensord.detect.web.shells import TUNNEL
from sensord.util.text import format_count

BEHAVIOUR_CONFIDENCE, MAX_CONFIDENCE = 0.85, 0.99
_STATUS_NAMES = "none", "1xx", "2xx", "3xx", "4xx", "5xx"
_PROBE = [*SYNTAX_KINDS].index("probe")


class Examples(NamedTuple):
    """Of the requests that caused an activity's reports."""

    urls: tuple[str, ...]
    src_port: int
    connection_id: int


def _format_counts(names: Iterable[str], counts: Any) -> str:
    pairs = sorted(zip(names, counts.tolist(), strict=True), key=lambda pair: -pair[1])
    return ", ".join(f"{name} ({count:,})" for name, count in pairs if count)


def _list_signs(activity: Any) -> Iterator[tuple[str, str]]:
    """Yield the stage's name and the text of each sign of an attack in `activity` (ACTIVITY), the gravest first."""
    if activity["session"]:
        stage = "http tunnel" if activity["session"] == TUNNEL else "web shell"
        yield (
            stage,
            f"sent {format_count(activity['session_count'], 'request')}, {activity['opaque_count']:,} with an opaque "
            "body, to one script that no page links to and no other client posts to; its replies had "
            f"{activity['shortest_reply']:,} to {activity['longest_reply']:,} bytes",
        )
    if activity["attack_count"]:
        yield (
            "web probe" if activity["attack_count"] == activity["kind_counts"][_PROBE] else "web exploit",
            f"sent {format_count(activity['attack_count'], 'request')} with the syntax of "
            f"{_format_counts(SYNTAX_KINDS.values(), activity['kind_counts'])}; "
            f"found in {_format_counts(PARTS.values(), activity['part_counts'])}; "
            f"reply statuses: {_format_counts(_STATUS_NAMES, activity['status_counts'])}",
        )
    if activity["output_count"]:
        count = format_count(activity["output_count"], "response")
        yield "web shell", f"received the output of a system command or a system file in {count}"
    if activity["class_count"]:
        count = format_count(activity["class_count"], "class file")
        yield "class download", f"served {count} to the target's Java runtime, as happens after a JNDI lookup"
    if activity["is_scan"]:
        count = format_count(activity["missing_count"], "distinct path")
        yield "web probe", f"requested {count} that no page links to; each got status 400, 403 or 404"


def build_finding(activity: Any, examples: Examples, network_time: int) -> Finding:
    stages, texts = zip(*_list_signs(activity), strict=True)
    src, dst = (str(to_address(*activity[name].item())) for name in ("src", "dst"))
    dst_port = int(activity["dst_port"]) or None
    confidence = 1 / (1 + math.exp(-1.5 - activity["margin"] / 2)) if activity["attack_count"] else BEHAVIOUR_CONFIDENCE
    return Finding(
        family="web_attack",
        key=f"web {dst} {dst_port}",
        stage=stages[0],
        title={"web shell": "Web shell", "http tunnel": "HTTP tunnel"}.get(stages[0], ""),
        confidence=MAX_CONFIDENCE if activity["output_count"] else min(confidence, MAX_CONFIDENCE),
        evidence=tuple(map(Fact, texts)),
        first_seen=int(activity["first_seen"]),
        last_seen=int(activity["last_seen"]),
        network_time=network_time,
        src=src,
        dst=dst,
        src_port=examples.src_port if dst_port else None,
        dst_port=dst_port,
        protocol=TCP,
        flow_count=max(int(activity["connection_count"]), 1),
        connection_id=examples.connection_id if dst_port else 0,
        indicators=tuple(("url", url) for url in examples.urls),
        is_successful=bool(activity["output_count"]),
        idle_timeout=IDLE_TIMEOUT,
    )
