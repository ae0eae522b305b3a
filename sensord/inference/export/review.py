"""Review a protocol's patterns before they are exported: report what is doubtful, and refuse what is wrong."""

from collections import Counter
from typing import NamedTuple

from msgspec import UNSET

from sensord.inference.profile import Profile
from sensord.util.text import format_count

MIN_RELIABLE_RATE, MIN_USABLE_RATE = 0.9, 0.5  # of the held-out conversations that the patterns match
MIN_HELD_OUT_COUNT = 4


class CheckResult(NamedTuple):
    """The conversations of other captures that the patterns match."""

    sampled_count: int
    by_service: Counter[str]  # those of known protocols
    by_port: Counter[tuple[str, int]]  # the others, by transport and server port


class Review(NamedTuple):
    warnings: list[str]
    errors: list[str]


def review_signature(profile: Profile, is_port_limited: bool, check: CheckResult | None) -> Review:
    """Review the signature of `profile`, which has its learned name and ports."""
    review = Review([], [])
    if profile.signature is not UNSET:
        count, match_count = profile.signature.held_out_count, profile.signature.held_out_match_count
        if match_count < MIN_RELIABLE_RATE * count:
            is_unusable = count >= MIN_HELD_OUT_COUNT and match_count < MIN_USABLE_RATE * count
            problems = review.errors if is_unusable else review.warnings
            problems.append(f"the patterns miss {count - match_count:,} of {count:,} held-out conversations")
        elif count < MIN_HELD_OUT_COUNT:
            review.warnings.append(
                f"the patterns were learned from {format_count(profile.flow_count, 'conversation')}, "
                "so they may depend on values that other conversations lack"
            )
    if check is None:
        if not is_port_limited:
            review.warnings.append(
                "the patterns match on any port, and were not checked against benign traffic (--check)"
            )
        return review
    if services := [name for name in check.by_service if not profile.name.endswith(name.lower().replace("-", "_"))]:
        review.errors.append(f"the patterns match known protocols in the --check captures: {', '.join(services)}")
    if other_count := sum(count for (_, port), count in check.by_port.items() if port not in profile.ports):
        review.warnings.append(f"the patterns match {format_count(other_count, 'conversation')} on other ports")
    return review
