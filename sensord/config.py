"""Every option, declared once with its type, default and help."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from difflib import SequenceMatcher
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import FieldInfo

from sensord.errors import SensordError


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Suppression(_Section, frozen=True):
    """Flows that raise no incident. An omitted field matches every flow."""

    src: Annotated[str, Meta(description="The initiator's address or network")] = ""
    dst: Annotated[str, Meta(description="The target's address or network")] = ""
    port: Annotated[int, Meta(ge=0, le=65535, description="The target's port")] | None = None
    family: Annotated[str, Meta(description="The family of attack")] = ""
    domain: Annotated[str, Meta(description="The server's name, or a parent domain of it")] = ""
    signature_id: Annotated[int, Meta(ge=1, le=1 << 32, description="Suricata's, or sensord's own")] | None = None
    note: Annotated[str, Meta(description="The name of a notice of Zeek or of a plugin")] = ""
    reason: Annotated[str, Meta(max_length=500, description="Why the rule exists; `status` shows it")] = ""
    expires: Annotated[date, Meta(description="The first day (UTC) of traffic that the rule ignores")] | None = None

    def __post_init__(self) -> None:
        networks = [ip_network(text, strict=False) for text in (self.src, self.dst) if text]
        if self.domain and not re.fullmatch(r"(\*?\.)?([\w-]+\.)*[\w-]*[a-z][\w-]*\.?", self.domain.lower(), re.ASCII):
            raise ValueError(f"`domain` is {self.domain!r}; expected an ASCII name such as example.com")
        has_term = self.family or self.domain or self.signature_id or self.note
        if self.port is None and not has_term and not any(network.prefixlen for network in networks):
            raise ValueError(
                "this `[[suppress]]` rule matches all traffic; set `family`, `port`, or a `src` or `dst` other than /0"
            )
        if len({network.version for network in networks}) > 1:
            raise ValueError(f"no flow matches `src` {self.src} and `dst` {self.dst}: their IP versions differ")


class Limits(_Section, frozen=True):
    """Table capacities. Memory is committed as the tables fill."""

    flows: Annotated[int, Meta(ge=2, le=1 << 28, description="Flows, at 128 bytes each")] = 1 << 20
    active_flows: Annotated[
        int, Meta(ge=1, description="Flows with more than one packet, at 500 to 930 bytes more")
    ] = 3 << 17
    context_windows: Annotated[int, Meta(ge=64, le=1 << 28, description="Context windows, at 80 bytes each")] = 1 << 20
    analyzer_mb: Annotated[int, Meta(ge=8, le=4096, description="Sizes the application analyzers' tables")] = 1024
    identity_mb: Annotated[int, Meta(ge=1, le=4096, description="Host and server names, and recent records")] = 56
    channels: Annotated[int, Meta(ge=64, le=1 << 24, description="Channels, at 1,400 bytes each")] = 1 << 17
    plugin_seconds: Annotated[float, Meta(gt=0, description="Timeout of a plugin's handler, in seconds")] = 3.0

    def __post_init__(self) -> None:
        if self.active_flows >= self.flows:
            raise ValueError("`active_flows` must be below `flows`")


class Logs(_Section, frozen=True):
    """The logs for other programs."""

    zeek_json: Annotated[bool, Meta(description="Write Zeek's logs as JSON, not TSV")] = False
    eve_flows: Annotated[bool, Meta(description="Add a record for each flow to eve.json")] = False
    eve_application: Annotated[bool, Meta(description="Add EVE records of DNS, HTTP, TLS and other protocols")] = False
    eve_socket: Annotated[str, Meta(description="A Unix stream socket that also gets the EVE records")] = ""
    conn: Annotated[bool, Meta(description="Have the daemon write conn.log")] = False
    application: Annotated[bool, Meta(description="Have the daemon write dns.log, http.log and the like")] = False
    alerts_mb: Annotated[int, Meta(ge=1, description="The daemon's budget for alerts and their evidence")] = 512
    flows_mb: Annotated[int, Meta(ge=1, description="The daemon's budget for each other log")] = 512


class Capture(_Section, frozen=True):
    """The daemon's inputs."""

    interfaces: Annotated[tuple[str, ...], Meta(max_length=256, description="Names of interfaces, or `any`")] = ()
    follow: Annotated[tuple[str, ...], Meta(max_length=64, description="eve.json files and Zeek logs to read")] = ()
    filter: Annotated[str, Meta(description="Take only packets that match this BPF filter")] = ""
    promiscuous: Annotated[bool, Meta(description="Also take frames that are addressed to other hosts")] = True
    ring_mb: Annotated[int, Meta(ge=0, le=2047, description="The kernel's ring; 0 uses Scapy's own capture")] = 48


class Zmq(_Section, frozen=True):
    """Where alerts are published."""

    endpoint: Annotated[str, Meta(description="The daemon's; else alerts.sock in `daemon.sockets`")] = ""
    secret_key: Annotated[str, Meta(description="The sensor's .secret file; needed beyond loopback")] = ""
    clients: Annotated[tuple[str, ...], Meta(description="The .public files of the clients that may subscribe")] = ()
    wait: Annotated[float, Meta(ge=0, le=3600, description="Seconds that `analyze` waits for a subscriber")] = 10.0

    def __post_init__(self) -> None:
        if bool(self.secret_key) != bool(self.clients):
            raise ValueError("`secret_key` and `clients` must be given together")


class Daemon(_Section, frozen=True):
    """The daemon's directories and resource limits."""

    name: Annotated[str, Meta(description="The `host` of its alerts; else the machine's name")] = ""
    out: Annotated[str, Meta(description="The log directory; else ~/.local/state/sensord")] = ""
    state: Annotated[str, Meta(description="The state directory; else `state` in `out`")] = ""
    sockets: Annotated[str, Meta(description="The socket directory; else /run/sensord, or the user's own")] = ""
    model: Annotated[str, Meta(description="A model directory; else `model` in `state`, on the bundled model")] = ""
    memory_mb: Annotated[int, Meta(ge=0, description="Sizes the tables; 0 is 500, or less on a small machine")] = 0
    workers: Annotated[int, Meta(ge=1, le=256, description="Threads that meter flows")] = 1
    metrics: Annotated[str, Meta(pattern=r"^(\S+:\d{1,5})?$", description="ADDRESS:PORT to serve Prometheus on")] = ""


class Config(_Section, frozen=True):
    home_nets: Annotated[tuple[str, ...], Meta(description="Your own networks, beside the private ranges")] = ()
    signatures: Annotated[tuple[str, ...], Meta(description="Files of your own protocol signatures")] = ()
    suppress: tuple[Suppression, ...] = ()
    limits: Limits = Limits()
    logs: Logs = Logs()
    capture: Capture = Capture()
    zmq: Zmq = Zmq()
    daemon: Daemon = Daemon()
    plugins: Annotated[dict[str, dict[str, Any]], Meta(description="A table of options for each plugin to load")] = {}

    def __post_init__(self) -> None:
        for network in self.home_nets:
            if not ip_network(network, strict=False).prefixlen:
                raise ValueError(f"`home_nets` entry {network} matches every address; list only your own networks")


def load_config(path: str | Path | None) -> Config:
    try:
        table = tomllib.loads(Path(path).read_text("utf-8-sig")) if path else {}
        _check_table(table, Config, "")
        return msgspec.convert(_expand_home_paths(table), Config)
    except (ValueError, RecursionError) as error:
        raise SensordError(f"{path}: {str(error).replace('`$.', '`')}") from None


def _expand_home_paths(value: Any) -> Any:
    """Expand a leading `~/` in every string of `value`."""
    if isinstance(value, dict):
        return {key: _expand_home_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_expand_home_paths, value)]
    return str(Path(value).expanduser()) if isinstance(value, str) and value.startswith("~/") else value


def list_options(section: type[_Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every option of `section` and its subsections, with its dotted name."""
    for field in msgspec.structs.fields(section):
        if subsection := _get_section_type(field):
            yield from list_options(subsection, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def _get_section_type(field: FieldInfo) -> type[_Section] | None:
    kinds = field.type, *get_args(field.type)
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, _Section)), None)


def _check_table(table: dict[str, Any], section: type[_Section], prefix: str) -> None:
    """Raise ValueError for the first unknown key or invalid value, naming the nearest valid one."""
    fields = {field.name: field for field in msgspec.structs.fields(section)}
    for key, value in table.items():
        if key not in fields:
            names = [*(prefix + name for name in fields), *dict(list_options(Config))]
            nearest = max(names, key=lambda name: SequenceMatcher(None, key.lower(), name.split(".")[-1]).ratio())
            raise ValueError(f"there is no option `{prefix}{key}`; the nearest is `{nearest}`")
        if subsection := _get_section_type(fields[key]):
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, dict):
                    _check_table(item, subsection, f"{prefix}{key}.")
            continue
        try:
            msgspec.convert(value, fields[key].type)
        except msgspec.ValidationError as error:
            nearest = _find_nearest_value(value, fields[key])
            advice = "" if nearest is None else f"; the nearest valid value is {msgspec.json.encode(nearest).decode()}"
            raise ValueError(f"`{prefix}{key}` cannot be {value!r}: {error}{advice}") from None


def _find_nearest_value(value: Any, field: FieldInfo) -> Any:
    """Return `value` coerced, wrapped in a list or clamped, whichever is first valid; otherwise the default."""
    annotated = get_args(field.type)[0] if field.default is None else field.type
    meta = get_args(annotated)[-1]
    bounds = [bound for bound in (meta.ge, meta.le) if bound is not None and isinstance(value, int | float)]
    for candidate in value, [value], *sorted(bounds, key=lambda bound: abs(bound - value)):
        with suppress(msgspec.ValidationError):
            return msgspec.convert(candidate, field.type, strict=False)
    return None if field.default is msgspec.NODEFAULT else field.default
