"""The severity of an attack, from its family's impact and the confidence in it."""

from sensord.schema.family import Family

CRITICAL_SEVERITY, LOWEST_SEVERITY = 1, 4
HIGH_CONFIDENCE, CRITICAL_CONFIDENCE = 0.9, 0.97


def compute_severity(family: Family, confidence: float, is_src_inside: bool, is_successful: bool = False) -> int:
    """Return 1 to 3. An inside attacker and a success each raise it one level, and a low `confidence` lowers it."""
    is_attacker_inside = is_src_inside and not family.is_src_reflector
    severity = max(family.severity - is_attacker_inside - is_successful, CRITICAL_SEVERITY)
    is_unconfirmed = severity == CRITICAL_SEVERITY and confidence < CRITICAL_CONFIDENCE and not is_successful
    return min(severity + (confidence < HIGH_CONFIDENCE or is_unconfirmed), LOWEST_SEVERITY - 1)
