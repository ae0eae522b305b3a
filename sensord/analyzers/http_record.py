"""The declaration of the HTTP record. Kernels that only read it do not depend on the parser."""

import numpy as np

from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.files import MIME_TYPES, find_file_rows
from sensord.analyzers.schema import MISSING, Column, Labels, RecordType

BODY_SAMPLE_BYTES, HEADER_SAMPLE_BYTES, RESPONSE_SAMPLE_BYTES = 2048, 2048, 256

# Bit i of `request_headers` and `response_headers` tells whether COMMON_HEADERS[i] is present.
# fmt: off
COMMON_HEADERS = (
    "content-length", "transfer-encoding", "host", "user-agent", "referer", "origin", "cookie", "content-type",
    "content-encoding", "content-disposition", "server", "accept", "accept-language", "accept-encoding", "connection",
    "authorization", "proxy-authorization", "proxy-connection", "cache-control", "pragma", "upgrade", "range",
    "if-modified-since", "if-none-match", "x-requested-with", "x-forwarded-for", "upgrade-insecure-requests", "expect",
    "date", "set-cookie", "location", "last-modified", "etag", "expires", "www-authenticate", "x-powered-by",
)
# fmt: on


def _copy_decoded_types(batches: dict[str, RecordBatch]) -> None:
    """Set `resp_mime_number` of encoded responses from their files, which are emitted in the same batch."""
    rows = batches["http"].rows
    indices = np.flatnonzero(rows["encoded_file_id"] != MISSING)
    if len(indices) and (files := batches.get("files")):
        file_rows = find_file_rows(files, rows["encoded_file_id"][indices])
        rows["resp_mime_number"][indices] = np.where(file_rows >= 0, files.rows["mime_number"][file_rows], MISSING)


HTTP = RecordType(
    "http",
    [
        Column("trans_depth", "count"),
        *(Column(name, "string") for name in ("method", "host", "uri", "referrer", "version", "user_agent", "origin")),
        *(Column(name, "count") for name in ("request_body_len", "response_body_len", "status_code")),
        Column("status_msg", "string"),
        Column("info_code", "count"),
        Column("info_msg", "string"),
        *(
            column
            for side in ("orig", "resp")
            for column in (
                Column(f"{side}_fuids", "vector[string]"),
                Column(f"{side}_filenames", "vector[string]"),
                Column(f"{side}_mime_types", "vector[string]", labels=Labels(f"{side}_mime_number", MIME_TYPES)),
                Column(f"{side}_mime_number", "count", is_logged=False),
            )
        ),
        *(
            Column(name, "count", is_logged=False)
            for name in (
                "request_version",  # 9, 10 or 11
                "header_order_hash",  # of the request's header names, in their letter case
                "header_count",
                "request_headers",  # see COMMON_HEADERS
                "response_header_count",
                "response_headers",
                "cookie_length",
                "uri_length",  # as sent
                "encoded_file_id",  # of a response body that is typed after decoding
            )
        ),
        Column("response_delay", "interval", is_logged=False),
        *(Column(name, "string", is_logged=False) for name in ("request_content_type", "content_type", "server")),
        Column("raw_uri", "bytes", is_logged=False, is_sensitive=True),  # as sent
        Column("body_sample", "bytes", is_logged=False, is_sensitive=True),  # the request's first BODY_SAMPLE_BYTES
        # Lines, each ending in LF, of the request's cookies, uncommon headers and headers with a "{"
        Column("header_sample", "bytes", is_logged=False, is_sensitive=True),
        Column("response_sample", "bytes", is_logged=False, is_sensitive=True),  # missing if the body is compressed
    ],
    create_postprocessor=lambda: _copy_decoded_types,
)
