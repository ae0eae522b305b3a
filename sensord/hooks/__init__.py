"""The plugin API. Only the names exported here are stable; docs/plugins.md documents them."""

from sensord.errors import SensordError
from sensord.hooks.delivery import Courier, IncidentCourier, ReceiverError, RefusedError, RetryAfterError
from sensord.hooks.events import Connection, UnknownProtocol, Verdict
from sensord.hooks.flows import FlowBatch
from sensord.hooks.plugin import Plugin, event
from sensord.hooks.records import RecordColumns, RecordConnection
from sensord.incidents.incident import Fact, Incident

__all__ = [
    "Connection",
    "Courier",
    "Fact",
    "FlowBatch",
    "Incident",
    "IncidentCourier",
    "Plugin",
    "ReceiverError",
    "RecordColumns",
    "RecordConnection",
    "RefusedError",
    "RetryAfterError",
    "SensordError",
    "UnknownProtocol",
    "Verdict",
    "event",
]
