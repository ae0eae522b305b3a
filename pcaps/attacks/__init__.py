"""Attack scenarios. They are only written to files, and every payload is inert text or random bytes."""

from pcaps.attacks import control, exfiltration, floods, guessing, lateral, reflection, scans, tunnels, web, web_floods

__all__ = [
    "control",
    "exfiltration",
    "floods",
    "guessing",
    "lateral",
    "reflection",
    "scans",
    "tunnels",
    "web",
    "web_floods",
]
