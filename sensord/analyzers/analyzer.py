"""The declaration of an analyzer, and of the payload signatures that select it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sensord.analyzers.schema import RecordType

CLIENT, SERVER, EITHER = range(3)  # the sender of a signature; with EITHER, the client is the connection's originator


class Signature(NamedTuple):
    r"""The first bytes, at most 32, of a UDP datagram or of a TCP direction. The analyzer may still REJECT them.

    `pattern` is a regular expression of fixed width: literals, \xNN, `.` and [classes], each optionally with {count}.
    """

    transport: int  # TCP or UDP
    sender: int
    pattern: bytes
    ports: tuple[int, ...] = ()  # for a weak pattern: one of the connection's ports must be among these
    matches_midstream: bool = False  # for a strong pattern: also try it at the start of later TCP segments


class Analyzer(NamedTuple):
    """`kernel` is called with a `Context`, an array of `state_dtype` and a row pool for each of `record_types`."""

    name: str
    kernel: Callable[..., None]
    state_dtype: np.dtype
    record_types: Sequence[RecordType]
    signatures: Sequence[Signature]
