"""Match addresses, domains, URLs, hashes, certificates and TLS fingerprints against intel files and lists."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import polars as pl
from msgspec import Meta

from sensord.hooks import Connection, FlowBatch, Plugin, RecordColumns, RecordConnection
from sensord.hooks.intel_index import IndicatorIndex, Item, normalize_urls

MAX_CERTIFICATE_ALIASES = 1 << 16
_CERTIFICATE_TYPES, _FILE_TYPES, _JA3_TYPES = ("CERT_HASH", "HASH"), ("FILE_HASH", "HASH"), ("JA3", "HASH")
_TYPES_BY_EVENT = {
    "new_connection_batch": ("ADDR", "SUBNET"),
    "dns_batch": ("DOMAIN",),
    "http_batch": ("DOMAIN", "URL"),
    "ssl_batch": ("DOMAIN", "JA4", *_JA3_TYPES, *_CERTIFICATE_TYPES),
    "x509_batch": _CERTIFICATE_TYPES,
    "files_batch": _FILE_TYPES,
}


class Intel(Plugin):
    files: Annotated[list[str], Meta(description="Zeek intel files, or lists with an indicator on each line")]
    severity: Annotated[int, Meta(ge=1, le=4, description="Of a match")] = 2

    def sensord_check(self) -> None:
        self._index = IndicatorIndex([Path(path).expanduser() for path in self.files], self.counts)
        self.counts = +self.counts
        self._listed_sha1s: dict[str, str] = {}  # by SHA-256: x509 has a certificate once, and ssl only its SHA-256

    def sensord_init(self) -> None:
        columns = {"ts": "time", "uid": "string", "id.orig_h": "addr", "id.resp_h": "addr"}
        columns |= {"seen.indicator": "string", "seen.where": "enum", "matched": "set[enum]", "sources": "set[string]"}
        self._log = self.log_stream("intel", **columns)
        for event_name, types in _TYPES_BY_EVENT.items():
            if self._index.types.isdisjoint(types):
                self.disable_event(event_name)

    def new_connection_batch(self, batch: FlowBatch) -> None:
        for name, where in ("orig_h", "Conn::IN_ORIG"), ("resp_h", "Conn::IN_RESP"):
            is_candidate = self._index.match_addresses(batch.get_addresses(name))
            for c in batch.connections(is_candidate) if is_candidate.any() else ():
                address = getattr(c.id, name)
                self._report_match(self._index.find_address_items(address), address, where, c)

    def dns_batch(self, batch: RecordColumns) -> None:
        if batch := self._index.select_candidates(batch, "query"):
            self._match_domains(batch, batch["query"], "DNS::IN_REQUEST")

    def http_batch(self, batch: RecordColumns) -> None:
        url_columns = ("uri", "referrer") if "URL" in self._index.types else ()
        if not (batch := self._index.select_candidates(batch, "host", *url_columns)):
            return
        hosts = batch["host"]
        self._match_domains(batch, hosts.str.splitn(":", 2).struct[0], "HTTP::IN_HOST_HEADER")
        if url_columns:
            uri, host = pl.col("uri"), pl.col("host").fill_null("")
            frame = batch.to_frame("uri", "referrer").with_columns(hosts)
            url = pl.when(uri.str.starts_with("/")).then(host + uri).otherwise(uri)  # a proxy request has the whole URL
            urls, referrers = frame.select(url=normalize_urls(url), referrer=normalize_urls(pl.col("referrer")))
            self._match_values(batch, urls, ("URL",), "HTTP::IN_URL")
            self._match_values(batch, referrers, ("URL",), "HTTP::IN_REFERRER_HEADER")

    def ssl_batch(self, batch: RecordColumns) -> None:
        columns = "server_name", "ja3", "ja4", "cert_chain_fps"
        if not self._listed_sha1s and not (batch := self._index.select_candidates(batch, *columns)):
            return
        self._match_domains(batch, batch["server_name"], "SSL::IN_SERVER_NAME")
        self._match_values(batch, batch["ja3"], _JA3_TYPES, "SSL::IN_JA3")
        self._match_values(batch, batch["ja4"], ("JA4",), "SSL::IN_JA4")
        if not self._index.types.isdisjoint(_CERTIFICATE_TYPES):
            chains = batch.to_frame("cert_chain_fps").with_row_index().explode("cert_chain_fps").drop_nulls()
            rows, fingerprints = chains
            self._match_values(batch, fingerprints, _CERTIFICATE_TYPES, "X509::IN_CERT", rows)
            if self._listed_sha1s:
                sha1s = fingerprints.replace_strict(self._listed_sha1s, default=None)
                self._match_values(batch, sha1s, _CERTIFICATE_TYPES, "X509::IN_CERT", rows)

    def x509_batch(self, batch: RecordColumns) -> None:
        for record in batch.records(self._index.match_keys(batch["sha1"])):
            if not record.fingerprint:  # Suricata logs only the SHA-1
                items = self._index.find_items(record.sha1, _CERTIFICATE_TYPES)
                self._report_match(items, record.sha1, "X509::IN_CERT", record.conn)
            elif len(self._listed_sha1s) < MAX_CERTIFICATE_ALIASES:
                self._listed_sha1s[record.fingerprint] = record.sha1

    def files_batch(self, batch: RecordColumns) -> None:
        if batch := self._index.select_candidates(batch, "sha256"):
            self._match_values(batch, batch["sha256"], _FILE_TYPES, "Files::IN_HASH")

    def _match_values(
        self, batch: RecordColumns, values: pl.Series, types: tuple[str, ...], where: str, rows: pl.Series | None = None
    ) -> None:
        """Report the `values` that are indicators of `types`. `rows` has each value's row, by default its index."""
        if len(indices := self._index.match_keys(values)):
            records = batch.records(indices if rows is None else rows.gather(indices))
            self._report_matches(records, values.gather(indices), where, lambda key: self._index.find_items(key, types))

    def _match_domains(self, batch: RecordColumns, names: pl.Series, where: str) -> None:
        if "DOMAIN" in self._index.types:
            names = names.str.to_lowercase().str.strip_chars_end(".")
            if len(rows := self._index.match_domains(names)):
                self._report_matches(batch.records(rows), names.gather(rows), where, self._find_domain_items)

    def _find_domain_items(self, name: str) -> list[Item]:
        """Return the items of `name` and its parent domains, up to the first that is whitelisted."""
        items: list[Item] = []
        for domain in self._index.list_parent_domains(name):
            listed = self._index.find_items(domain, ("DOMAIN",))
            if any(item["meta.whitelist"] for item in listed):
                break
            items += listed
        return items

    def _report_matches(
        self, records: list[Any], values: pl.Series, where: str, find_items: Callable[[str], list[Item]]
    ) -> None:
        for record, value in zip(records, values, strict=True):
            self._report_match(find_items(value), value, where, record.conn)

    def _report_match(self, items: list[Item], seen: str, where: str, c: Connection | RecordConnection) -> None:
        if not items or any(item["meta.whitelist"] for item in items):
            return
        src, dst = c.id.orig_h, c.id.resp_h
        row = {"id.orig_h": src or None, "id.resp_h": dst or None, "seen.indicator": seen, "seen.where": where}
        matched, sources = {f"Intel::{item['type']}" for item in items}, {item["meta.source"] for item in items}
        self._log.write(ts=c.ts, uid=c.uid or None, matched=matched, sources=sources, **row)
        for item in items:
            if item["meta.do_notice"] and item["meta.if_in"] in (None, where.upper(), "INTEL::IN_ANYWHERE"):
                description = f": {item['meta.desc']}" if item["meta.desc"] else ""
                message = f"{item['indicator']} is listed by {item['meta.source']}{description}"
                key = item["indicator"], dst if where == "Conn::IN_ORIG" else src
                self.notice("Intel_Match", message, conn=c, severity=self.severity, identifier=key)
