"""The profile of a learned protocol, stored as versioned JSON.

Each field declares its stored key, so renaming an attribute does not change the format. Payload bytes are stored in
hexadecimal.
"""

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from sensord.errors import SensordError
from sensord.storage.atomic import SECRET_FILE_MODE, write_atomically

VERSION = 1

FieldKind = Literal["constant", "enum", "length", "counter", "integer", "string", "random", "bytes"]
Endian = Literal["big", "little"]
Size = Annotated[int, Meta(ge=0, le=1 << 30)]
Adjustment = Annotated[int, Meta(ge=-(1 << 16), le=1 << 16)]
Name = Annotated[str, Meta(pattern=r"\A[a-z][a-z0-9_]{0,63}\Z")]
Hex = Annotated[str, Meta(pattern=r"\A([0-9a-f]{2}){0,255}\Z")]
Byte = Annotated[int, Meta(ge=0, le=255)]
Probability = Annotated[float, Meta(ge=0, le=1)]


class Framing(Struct, frozen=True):
    """The length field: a message's total length is the integer at `offset` plus `adjustment`."""

    offset: Size = field(name="offset")
    size: Literal[1, 2, 4] = field(name="size")
    endian: Endian = field(name="endian")
    adjustment: Adjustment = field(name="adjust")


class Field(Struct, omit_defaults=True):
    """One field of a layout. It has a fixed `size`, a length prefix or `terminators`, or takes the remaining bytes."""

    name: Name = field(name="name")
    kind: FieldKind = field(name="kind")
    size: Size = field(name="size", default=0)
    is_length_prefixed: bool = field(name="counted", default=False)  # the previous field contains the size
    # the field ends before the first of these bytes
    terminators: list[Byte] = field(name="until", default_factory=list)
    trailer_size: Size = field(name="leaves", default=0)  # the field ends this many bytes before the message
    length_target: Size = field(
        name="measures", default=0
    )  # For a decimal length: the index of the later field whose size it contains.
    endian: Endian = field(name="endian", default="big")
    max_seen_size: Size = field(name="longest", default=0)  # of a variable-size field
    limit: Size | None = field(name="limit", default=None)  # a longer field is a violation
    keyword: Hex = field(name="keyword", default="")  # for a constant that is a keyword
    confidence: Probability | None = field(name="confidence", default=None)  # that both of its boundaries are correct


class MessageType(Struct):
    name: str = field(name="name")
    key: Hex = field(name="key")  # the bytes that identify the type; empty for the default type
    key_position: Size = field(name="key_at")  # a byte offset (binary) or a word index (text)
    to_server: bool = field(name="to_server")
    count: Size = field(name="count")
    fields: list[Field] = field(name="fields")


class Keyword(Struct):
    hex: Hex = field(name="hex")
    text: str = field(name="text")  # the same bytes, escaped, for the reader
    count: Size = field(name="count")


class HsmmTables(Struct):
    """See `hsmm.Tables`."""

    symbols: list[Byte] = field(name="symbols")
    initial: list[Probability] = field(name="initial")
    transition: list[list[Probability]] = field(name="transition")
    hazard: list[list[Probability]] = field(name="hazard")
    emission: list[list[list[Probability]]] = field(name="emission")


class Conversation(Struct):
    """A hidden Markov model whose symbols are the indices of the profile's types."""

    initial: list[float] = field(name="initial")
    transition: list[list[float]] = field(name="transition")
    emission: list[list[float]] = field(name="emission")
    typical_order: list[str] = field(name="usual_order")


class Pattern(Struct, frozen=True, omit_defaults=True):
    """Conditions on one payload segment, all of which must hold. A rule of a signature file can express each."""

    # The leading bytes in hexadecimal, with `??` for any byte
    prefix: Annotated[str, Meta(pattern=r"\A([0-9a-f]{2}|\?\?){0,16}\Z")] = field(name="prefix", default="")
    # A word that starts within the first 128 bytes
    word: Annotated[str, Meta(pattern=r"\A[A-Za-z_.-]{0,16}\Z")] = field(name="word", default="")
    framing: Framing | None = field(name="framing", default=None)  # must give the size of the segment
    size: Annotated[int, Meta(ge=0, le=65535)] = field(name="size", default=0)  # of the segment; 0 for any
    to_server: bool | None = field(name="to_server", default=None)  # None for both directions


class Signature(Struct):
    """The patterns that identify a protocol, and their results on conversations that they were not learned from."""

    patterns: list[Pattern] = field(name="patterns")
    held_out_count: Size = field(name="held_out")
    held_out_match_count: Size = field(name="held_out_matched")
    other_count: Size = field(name="others")  # conversations of known protocols in the input; none matches


class Profile(Struct, kw_only=True):
    version: int = field(name="version", default=VERSION)
    name: Name = field(name="name")
    transport: Literal["tcp", "udp"] | None = field(name="transport", default=None)
    ports: list[Annotated[int, Meta(ge=0, le=65535)]] = field(name="ports", default_factory=list)
    encoding: Literal["text", "binary"] = field(name="encoding")
    message_count: Size = field(name="messages")
    flow_count: Size = field(name="flows")
    coverage: float = field(name="coverage")  # the fraction of the training messages that are valid
    framing: Framing | None = field(name="framing", default=None)
    line_end: Hex = field(name="line_end", default="")  # set where each line is a message
    separators: list[Byte] = field(name="separators", default_factory=list)  # between the words of a text protocol
    is_closed: bool = field(name="closed", default=False)  # whether an unseen type is a violation
    # The size of the clear header, if the rest of each message is encrypted or compressed
    header_size: Size | UnsetType = field(name="clear_header", default=UNSET)
    signature: Signature | UnsetType = field(name="signature", default=UNSET)
    keywords: list[Keyword] = field(name="keywords")
    types: list[MessageType] = field(name="types")
    conversation: Conversation | None = field(name="conversation", default=None)
    hsmm: HsmmTables = field(name="hsmm")

    def get_summary(self) -> dict[str, object]:
        """Return the profile's metadata and counts. The result contains no payload bytes."""
        return {
            "name": self.name,
            "transport": self.transport,
            "ports": self.ports,
            "encoding": self.encoding,
            "messages": self.message_count,
            "flows": self.flow_count,
            "types": len(self.types),
            "keywords": len(self.keywords),
            "coverage": self.coverage,
        }

    def encode_json(self) -> bytes:
        text = msgspec.json.format(msgspec.json.encode(self)).decode()
        text = re.sub(r"\[\n[-+\d.e,\s]+\]", lambda numbers: " ".join(numbers[0].split()), text)
        return f"{text}\n".encode()

    def save(self, path: Path) -> None:
        """Write the profile to `path` with mode 0600: a constant password can be learned as a keyword."""
        with write_atomically(path, permissions=SECRET_FILE_MODE) as file:
            file.write(self.encode_json())

    @classmethod
    def load(cls, path: Path) -> Profile:
        content = path.read_bytes()
        try:
            version = msgspec.json.decode(content, type=_Versioned).version
            if version > VERSION:
                raise SensordError(f"{path}: a profile of version {version} needs a newer sensord")
            return msgspec.json.decode(content, type=cls)
        except (ValueError, RecursionError) as error:
            raise SensordError(f"{path}: not a protocol profile ({error})") from error


class _Versioned(Struct):
    version: int = field(name="version")


def escape_bytes(raw: bytes) -> str:
    """Return `raw` as printable ASCII with backslash escapes."""
    return raw.decode("latin-1").encode("unicode_escape").decode()
