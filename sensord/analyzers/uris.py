"""Redact a URI from Python, as the HTTP analyzer does."""

import numpy as np

from sensord.analyzers.batches import ESCAPED, copy_escaped
from sensord.analyzers.heap import TEXT, create_heap, get_text
from sensord.analyzers.redaction import append_redacted_uri
from sensord.jit import Array, kernel

MAX_URI_BYTES = 1 << 14
_MAX_EXPANSION = 16
_MIN_HEAP_BYTES = 1 << 14  # for a slab of each small size


def redact_uri(uri: str) -> str:
    """Return the first MAX_URI_BYTES of `uri`, percent-decoded, redacted and escaped like http.log's `uri`."""
    data = np.frombuffer(uri.encode(errors="surrogatepass")[:MAX_URI_BYTES], np.uint8)
    size = _MAX_EXPANSION * (len(data) + 64)
    output = np.empty(size, np.uint8)
    return bytes(
        output[: _redact(data, create_heap(4 * size + _MIN_HEAP_BYTES), np.full(1, -1).view(TEXT), output)]
    ).decode()


@kernel
def _redact(data: Array, heap: Array, texts: Array, output: Array) -> int:
    """Write the redacted `data` to `output` (both uint8), and return its length. `texts` is a missing TEXT [1]."""
    append_redacted_uri(heap, texts[0], data, 0, len(data))
    uri = get_text(heap, texts[0])
    return copy_escaped(output, 0, uri, 0, len(uri), ESCAPED)
