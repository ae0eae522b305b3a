"""Formatting for display, and escaping of untrusted text from packets, plugins and other tools."""

MAX_TEXT_LENGTH = 1000


def escape_unprintable(text: str | bytes, max_length: int | None = MAX_TEXT_LENGTH) -> str:
    """Truncate `text` to `max_length`, and escape control characters and invalid UTF-8."""
    text = text[:max_length].decode(errors="backslashreplace") if isinstance(text, bytes) else text[:max_length]
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_duration(seconds: float) -> str:
    for limit, size, unit in (1, 1e-3, "ms"), (120, 1, "s"), (7200, 60, "min"), (172_800, 3600, "h"):
        if seconds < limit:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 86_400:,.0f} days"
