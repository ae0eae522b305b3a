"""Compile or load the analyzers' kernels in advance. On a live link, compiling at first use would drop packets."""

import numpy as np

from sensord.analyzers import files, quic
from sensord.analyzers.batches import RecordBatch
from sensord.analyzers.column_cache import ColumnCache
from sensord.analyzers.connections import CURSOR
from sensord.analyzers.dhcp import DHCP_MESSAGE
from sensord.analyzers.dhcp_transactions import TransactionJoiner
from sensord.analyzers.heap import create_heap
from sensord.analyzers.rows import create_row_pool
from sensord.analyzers.stage import AnalyzerStage
from sensord.analyzers.tls import SSL
from sensord.config import Limits


def load_analyzer_kernels(limits: Limits) -> None:
    """Call the kernel of each analyzer, and the kernels that only postprocessors call."""
    AnalyzerStage(limits).load_kernels()
    data, initials = np.zeros(8, np.uint8), np.zeros(1, quic.QUIC_INITIAL.dtype)
    files._detect_decoded_type(data)
    quic._parse_hellos(
        np.zeros(1, CURSOR), create_heap(1 << 16), create_row_pool(SSL, 1), initials, data, np.zeros(3, np.int64)
    )
    ssl = RecordBatch.from_dicts(SSL, [{"ja3": ""}])
    ColumnCache(SSL, ["ja3"], ["ja4"]).fill_columns(ssl, lambda _, value: [value])
    TransactionJoiner()(
        {"dhcp_message": RecordBatch.from_dicts(DHCP_MESSAGE, [{"xid": 0, "msg_type_code": 0, "uid": "C" * 12}])}
    )
