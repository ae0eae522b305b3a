"""What a registered sink is given, and what it declares."""

from collections.abc import Sequence
from dataclasses import dataclass

from sensord.config import Config
from sensord.engine.sink import Sink
from sensord.identity.store import IdentityStore
from sensord.payload.signatures import Service
from sensord.sinks.journal import Journal
from sensord.sinks.output_directory import OutputDirectory
lazy from sensord.hooks.delivery import Courier

type _Couriers = Sequence[Courier]  # a dataclass evaluates its annotations, but not an alias


@dataclass(frozen=True)
class SinkContext:
    config: Config
    services: Sequence[Service]  # by service index
    directory: OutputDirectory | None  # None in an analysis without `out`
    journal: Journal | None = None  # the daemon's durable alert log
    couriers: _Couriers = ()  # the delivery queues of the daemon's plugins
    identity: IdentityStore | None = None  # the daemon's
    zmq_endpoint: str = ""  # of an analysis
    writes_parquet: bool = False

    @property
    def live(self) -> bool:
        return self.journal is not None

    def get_directory(self) -> OutputDirectory:
        """Return the output directory, which exists for every sink that `list_files` has enabled."""
        assert self.directory
        return self.directory


class RegisteredSink(Sink):
    """The base class of the sinks in `registry.SINKS`."""

    def __init__(self, context: SinkContext) -> None:
        self.context = context

    @classmethod
    def list_files(cls, config: Config, live: bool) -> Sequence[str]:
        """Return the names of the files that the sink writes. Their ownership is checked before any is written."""
        return ()

    @classmethod
    def is_enabled(cls, context: SinkContext) -> bool:
        """By default, a sink is enabled if it lists a file and the run has an output directory."""
        return bool(context.directory and cls.list_files(context.config, context.live))
