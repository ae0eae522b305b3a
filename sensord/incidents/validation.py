"""Validation of the settings that name a family of attack, which depends on the model's taught labels."""

from collections.abc import Iterable
from difflib import SequenceMatcher

from sensord.config import Config
from sensord.detect.model import Model
from sensord.errors import SensordError
from sensord.schema.families import BENIGN, FAMILIES, get_family, normalize_family

_PORTLESS_FAMILIES = {"icmp_flood", "icmp_tunnel"}


def check_suppressions(config: Config, model: Model) -> None:
    """Raise SensordError for a `[[suppress]]` rule that can match no alert, or an unknown family to block."""
    for rule_number, rule in enumerate(config.suppress, 1):
        location = f"`[[suppress]]` rule {rule_number}"
        if rule.family:
            check_family(rule.family, {*model.labels, *model.taught_labels}, location)
        if rule.port is not None and normalize_family(rule.family) in _PORTLESS_FAMILIES:
            raise SensordError(f"{location}: family {rule.family!r} has no ports; remove `port`")
    check_blocked_families(config, model)


def check_blocked_families(config: Config, model: Model) -> None:
    """Raise SensordError for an unknown name in the nftables plugin's `families`. A plugin cannot see taught labels."""
    families = config.plugins.get("nftables", {}).get("families")
    if isinstance(families, list | tuple | set | frozenset):  # the plugin loader reports other types
        for family in families:
            check_family(str(family), {*model.labels, *model.taught_labels}, "[plugins.nftables] `families`")


def check_family(family: str, labels: Iterable[str], location: str) -> None:
    """Raise SensordError unless `family` is built in or one of a model's `labels`. `location` starts the message."""
    families = sorted({*FAMILIES, *labels} - {BENIGN})
    normalized = normalize_family(family)
    if normalized in map(normalize_family, families):
        return

    def compute_similarity(candidate: str) -> float:
        names = candidate, get_family(candidate).title
        return max(SequenceMatcher(None, normalized, normalize_family(name)).ratio() for name in names)

    raise SensordError(
        f"{location}: there is no family {family!r}; the nearest is `{max(families, key=compute_similarity)}`. "
        f"This model has: {', '.join(families)}"
    )
