"""HTTP/1 messages of varied clients and servers. Attack and benign scenarios use the same ones."""

import struct
from http import HTTPStatus

from pcaps.protocols import words
from pcaps.wire.random_source import BASE62, HEX, RandomSource

BROWSERS = (
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/{}.0.0.0 Safari/537.36",
    "Mozilla/5.0 (X11; Linux x86_64; rv:{0}.0) Gecko/20100101 Firefox/{0}.0",
    "Mozilla/5.0 (Macintosh; Intel Mac OS X 10_15_7) AppleWebKit/605.1.15 (KHTML, like Gecko) Version/17.{} Safari",
    "Mozilla/5.0 (Linux; Android 13; K) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/{}.0.0.0 Mobile Safari/537.36",
    "Mozilla/5.0 (Windows NT 6.1; WOW64; Trident/7.0; rv:11.0) like Gecko",
    "Mozilla/4.0 (compatible; MSIE 8.0; Windows NT 5.1; Trident/4.0; .NET CLR 2.0.{})",
)
PROGRAMS = (
    *words.split_words(
        "curl/7.{}.0 curl/8.5.0 Wget/1.21.3 python-requests/2.31.0 Python-urllib/3.11 Go-http-client/1.1"
    ),
    *words.split_words("okhttp/4.9.3 Java/1.8.0_{} axios/1.6.2 Microsoft-CryptoAPI/10.0 Dalvik/2.1.0"),
    "",
)
SERVERS = (
    "nginx",
    "nginx/1.22.1",
    "Apache",
    "Apache/2.4.57 (Debian)",
    "Microsoft-IIS/10.0",
    "lighttpd/1.4.59",
    "envoy",
)
FORM = "application/x-www-form-urlencoded"
JSON = "application/json"
BINARY = "application/octet-stream"
HTML = "text/html"
PORTS = (80, 80, 80, 80, 80, 8080, 8000, 8888, 3000, 5000)


class HttpProfile:
    """The request headers of one client and the response headers of one site.

    A browser's User-Agent comes with a browser's other headers, except with probability `spoof_probability`.
    """

    def __init__(
        self,
        rng: RandomSource,
        browser: bool | None = None,
        name: str = "",
        agent: str = "",
        spoof_probability: float = 0.1,
    ) -> None:
        self.rng, self.name, self.server = rng, name or words.generate_hostname(rng), rng.choice(SERVERS)
        if not name and rng.bernoulli(0.25):
            self.name = f"198.18.{rng.randrange(256)}.{rng.randrange(1, 255)}"
        browser = rng.bernoulli(0.5) if browser is None else browser
        agent = agent or rng.choice(BROWSERS if browser else PROGRAMS).format(rng.randint(50, 131))
        self.headers = [f"User-Agent: {agent}"] if agent else []
        if browser and rng.bernoulli(1 - spoof_probability):
            self.headers += [
                "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
                f"Accept-Language: {rng.choose_one('en-US,en;q=0.5', 'de-DE,de;q=0.9', 'en-GB,en;q=0.9', 'zh-CN')}",
                "Accept-Encoding: gzip, deflate",
            ]
            extras = (
                f"Referer: http://{self.name}/",
                f"Cookie: session={rng.random_text(BASE62, rng.log_uniform_int(16, 300))}",
            )
            self.headers += rng.sample([*extras, "Upgrade-Insecure-Requests: 1"], rng.randint(0, 3))
        else:
            self.headers += rng.sample(
                ["Accept: */*", "Accept-Encoding: gzip", "Cache-Control: no-cache"], rng.randint(0, 2)
            )
        self.headers.insert(
            rng.choose_one(0, len(self.headers)), rng.choose_one("Connection: keep-alive", "Connection: close", "")
        )
        self.version = rng.choose_one(*["1.1"] * 12, "1.0")
        self.error_page = self._build_page(rng.log_uniform_int(120, 2500))

    def build_head(self, method: str, path: str, *extra: str) -> bytes:
        """Return the request line and headers, without the terminating blank line."""
        lines = [f"{method} {path} HTTP/{self.version}", f"Host: {self.name}", *self.headers, *extra]
        return "".join(line + "\r\n" for line in lines if line).encode()

    def build_get(self, path: str, *extra: str, method: str = "GET") -> bytes:
        return self.build_head(method, path, *extra) + b"\r\n"

    def build_post(self, path: str, body: bytes, content_type: str = FORM, *extra: str, method: str = "POST") -> bytes:
        return (
            self.build_get(path, f"Content-Type: {content_type}", f"Content-Length: {len(body)}", *extra, method=method)
            + body
        )

    def build_form_request(self, page: str, value: str) -> bytes:
        """Return a GET or POST request that submits `value` in a form field."""
        rng = self.rng
        form = f"{rng.choose_one('id', 'id', 'q', 'file', 'page', 'name', 'search', 'cmd', 'user')}={value}"
        form += rng.choose_one("", "", "&Submit=Submit", "&submit=1", "&lang=en")
        return self.build_post(page, form.encode()) if rng.bernoulli(0.2) else self.build_get(f"{page}?{form}")

    def build_response(
        self, status: int = 200, size: int = 0, content_type: str = HTML, body: bytes | None = None
    ) -> bytes:
        rng = self.rng
        if body is None:
            if status >= 400:
                body, content_type = self.error_page, HTML
            elif status != 200 or not size:
                body = b""
            else:
                body = (
                    self._build_page(size)
                    if content_type == HTML
                    else words.generate_json(rng, size)
                    if content_type == JSON
                    else rng.random_bytes(size)
                )
        time_of_day = ":".join(f"{part % 24:02}" for part in struct.unpack("3B", rng.random_bytes(3)))
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", f"Server: {self.server}"]
        lines += [
            f"Date: Tue, 14 May 2024 {time_of_day} GMT",
            f"Content-Type: {content_type}",
            f"Content-Length: {len(body)}",
        ]
        if status in (301, 302):
            lines.append(f"Location: http://{self.name}/{rng.choose_one('', 'login', 'home/')}")
        elif status == 401:
            lines.append('WWW-Authenticate: Basic realm="Restricted"')
        elif len(self.name) % 2:
            lines += [f'ETag: "{rng.random_text(HEX, 16)}"', "Cache-Control: max-age=3600"]
        return "\r\n".join([*lines, "", ""]).encode() + body

    def _build_page(self, size: int) -> bytes:
        return (b"<!DOCTYPE html>\n<html><body>" + words.generate_text(self.rng, size, '<p class="{}">{}</p>\n'))[:size]
