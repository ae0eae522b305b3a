"""Convert between a connection's id and its conn.log `uid`, outside kernels."""

from sensord.flows.identity import UID_DIGITS, UID_WIDTH


def format_uid(connection_id: int) -> str:
    return "C" + "".join(UID_DIGITS[connection_id // 62**exponent % 62] for exponent in reversed(range(UID_WIDTH)))


def parse_uid(uid: str) -> int:
    """Return the base-62 digits after the first letter, modulo 2**63, as the log readers do."""
    value = 0
    for character in uid[1:]:
        value = (value * 62 + UID_DIGITS.find(character) % 63) % 2**63
    return value
