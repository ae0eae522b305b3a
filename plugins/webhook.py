"""POST each incident as JSON, or as a Slack, Teams or Discord message."""

import html
import re
import time
import urllib.request
from base64 import b64encode
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException
from string import punctuation
from typing import Annotated, Any, Literal
from urllib.parse import quote, unquote_to_bytes, urlsplit

import msgspec
from msgspec import Meta

from sensord import __version__
from sensord.hooks import Incident, IncidentCourier, Plugin, ReceiverError, RefusedError, RetryAfterError, SensordError

# These reject one message. Any other failure, such as an expired token, would affect every message, and is retried.
_MESSAGE_ERROR_STATUSES = {400, 409, 413, 415, 422}
_AMBIGUOUS_STATUSES = {403, 500}  # an outage, or a firewall or a parser that fails on one message
_MAX_CHAT_CHARACTERS = 1900  # Discord's limit is 2,000, and that of a Slack section 3,000
_DISCORD_SUPPRESS_EMBEDS = 1 << 2


class Webhook(Plugin):
    url: Annotated[str, Meta(pattern=r"^https?://\S+$", description="The URL to POST to; may contain user:password@")]
    format: Annotated[
        Literal["json", "slack", "teams", "discord"], Meta(description="The body format: json, slack, teams or discord")
    ] = "json"
    headers: Annotated[dict[str, str], Meta(description="Request headers, such as Authorization")] = {}  # noqa: RUF012
    severity: Annotated[int, Meta(ge=1, le=4, description="Post incidents of this severity or worse")] = 4
    retries: Annotated[int, Meta(ge=0, le=100, description="Retries per message; unlimited in the daemon")] = 5
    pause: Annotated[float, Meta(gt=0, description="Seconds before the first retry; it doubles")] = 1.0
    timeout: Annotated[float, Meta(gt=0, description="The response timeout, in seconds")] = 5.0

    def sensord_check(self) -> None:
        """Validate `url` and `headers` here, because urllib's errors would quote their secrets."""
        try:
            url = urlsplit(self.url)
            is_valid = bool((url.hostname or "").encode("idna")) and url.port != 0 and url.netloc.isprintable()
        except ValueError:
            is_valid = False
        if not is_valid:
            raise SensordError("`url` has an invalid host or port; percent-encode any / ? # [ ] in a password")
        for name, value in self.headers.items():
            if not re.fullmatch(r"[!-9;-~]+", name) or not re.fullmatch(r"[\t -~\xa0-\xff]*", value):
                raise SensordError("`headers` has a name or value with a character that HTTP does not allow")
        userinfo, _, host = url.netloc.rpartition("@")
        path, query = (quote(part, safe=punctuation) for part in (url.path, url.query))
        self._request_url = url._replace(netloc=host, path=path, query=query).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": f"sensord/{__version__}"}
        if userinfo:
            credentials = unquote_to_bytes(userinfo if ":" in userinfo else f"{userinfo}:")
            self._headers["Authorization"] = f"Basic {b64encode(credentials).decode()}"
        self._headers |= self.headers

    def sensord_init(self) -> None:
        # Redirects are not followed: they would send the headers to another host.
        self._opener = urllib.request.OpenerDirector()
        for handler in urllib.request.ProxyHandler, urllib.request.HTTPHandler, urllib.request.HTTPSHandler:
            self._opener.add_handler(handler())
        self._courier = IncidentCourier(self, self._encode_body, self._post_body, self.retries, self.pause)

    def incident(self, incident: Incident) -> None:
        self._courier.send_incident(incident)

    def sensord_done(self) -> None:
        self._courier.close()

    def _encode_body(self, incident: Incident) -> bytes | None:
        if incident.severity > self.severity:
            return None
        if self.format == "json":
            return msgspec.json.encode(msgspec.structs.replace(incident, behaviour=None))
        build_body = {"slack": build_slack_body, "teams": build_teams_body, "discord": build_discord_body}[self.format]
        return msgspec.json.encode(build_body(format_chat_text(incident)))

    def _post_body(self, body: bytes) -> None:
        request = urllib.request.Request(self._request_url, body, self._headers)
        try:
            with self._opener.open(request, timeout=self.timeout) as response:
                status, retry_after = response.status, response.headers.get("Retry-After", "")
        except HTTPException as error:  # its message may echo the request
            raise OSError(f"invalid HTTP response: {type(error).__name__}") from None
        if status in _MESSAGE_ERROR_STATUSES:
            raise RefusedError(f"HTTP status {status}")
        if status >= 300:
            error_type = ReceiverError if status in _AMBIGUOUS_STATUSES else RetryAfterError
            raise error_type(f"HTTP status {status}", parse_retry_after(retry_after))


def parse_retry_after(value: str) -> float:
    """Return the delay in seconds. `value` is a number of seconds or an HTTP date; anything else gives 0."""
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time.time() if date else float(value))
    return 0.0


def format_chat_text(incident: Incident) -> str:
    lines = [
        f"Severity {incident.severity}, {incident.state}: {incident.title}",
        f"Incident {incident.id}, revision {incident.revision}, last seen {incident.last_seen:%Y-%m-%d %H:%M:%S %Z}",
        f"Source: {_format_hosts(incident.src, incident.src_count)}",
        f"Destination: {_format_hosts(incident.dst, incident.dst_count)}",
        *(fact.text for fact in incident.evidence),
    ]
    return "\n".join(lines)[:_MAX_CHAT_CHARACTERS]


def _format_hosts(address: str, host_count: int) -> str:
    return (address or "unknown") + (f" and {host_count - 1:,} more" if host_count > 1 else "")


def build_slack_body(text: str) -> dict[str, Any]:
    """Slack does not parse a plain_text object. The top-level `text` is for notifications, and needs & < > escaped."""
    return {
        "text": html.escape(text.partition("\n")[0], quote=False),
        "mrkdwn": False,
        "parse": "none",
        "unfurl_links": False,
        "unfurl_media": False,
        "blocks": [{"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}],
    }


def build_teams_body(text: str) -> dict[str, Any]:
    """An Adaptive Card. A TextRun renders no Markdown, but would expand {{DATE()}} and {{TIME()}}."""
    lines = re.sub(r"\{(?=\{)", "{ ", text).splitlines()
    blocks = [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": line}]} for line in lines]
    card = {"type": "AdaptiveCard", "version": "1.2", "body": blocks}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


def build_discord_body(text: str) -> dict[str, Any]:
    """Discord renders no markup in a code block, which only a backtick can end."""
    content = "```\n" + text.replace("`", "\\x60")[:_MAX_CHAT_CHARACTERS] + "\n```"
    return {"content": content, "allowed_mentions": {"parse": []}, "flags": _DISCORD_SUPPRESS_EMBEDS}
