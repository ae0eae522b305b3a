"""All use of Dask: the connection, the local cluster, and waiting in the client and in tasks."""

import logging
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sensord.errors import SensordError, build_missing_extra_error

try:
    import distributed
except ImportError:
    raise build_missing_extra_error("sharing the work among Dask workers", "cluster") from None

MAX_WORKERS = 256
CONNECT_TIMEOUT = 30  # seconds, for the scheduler to answer and for its first worker
POLL_INTERVAL = 0.05  # seconds


class Cluster:
    """Runs functions on the workers. Dask repeats a task whose worker has died."""

    def __init__(self, client: distributed.Client, worker_count: int) -> None:
        self._client, self.worker_count = client, worker_count
        self._futures: list[distributed.Future] = []

    def submit_task(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._futures.append(self._client.submit(function, *arguments, pure=False))

    def count_running_tasks(self) -> int:
        """Return the number of unfinished tasks, or raise the exception of a failed one."""
        for future in [each for each in self._futures if each.done()]:
            self._futures.remove(future)
            if future.status != "finished":
                _get_result(future)
        return len(self._futures)

    def run_tasks(
        self, calls: Iterable[tuple[Any, ...]], on_poll: Callable[[], None], result_index: int | None = None
    ) -> Any:
        """Start `calls` in order, one for each worker at a time. Then return the result at `result_index`."""
        kept_future = None  # Dask would repeat a completed task if its future were kept and its worker died
        for index, call in enumerate(calls):
            self._wait_for_tasks(self.worker_count - 1, on_poll)
            self.submit_task(*call)
            kept_future = self._futures[-1] if index == result_index else kept_future
        self._wait_for_tasks(0, on_poll)
        return _get_result(kept_future) if kept_future else None

    def _wait_for_tasks(self, max_running_count: int, on_poll: Callable[[], None]) -> None:
        while self.count_running_tasks() > max_running_count:
            on_poll()
            time.sleep(POLL_INTERVAL)

    def wait_for_output(self, path: Path) -> None:
        """Return once a task has created `path`."""
        while not path.exists():
            self.count_running_tasks()
            time.sleep(POLL_INTERVAL)

    def cancel_tasks(self) -> None:
        futures, self._futures = self._futures, []
        self._client.cancel(futures)

    def run_on_workers(self, function: Callable[..., None], *arguments: Any) -> None:
        self._client.run(function, *arguments)


def _get_result(future: distributed.Future) -> Any:
    try:
        return future.result()
    except (distributed.KilledWorker, distributed.CancelledError) as error:
        raise SensordError(f"the cluster failed: {' '.join(str(error).split())}") from None


class CurrentTask:
    """The task that this thread of a worker is running."""

    def __init__(self) -> None:
        worker = distributed.get_worker()
        self._worker_state, self._task = worker.state, worker.state.tasks[worker.get_current_task()]
        self._has_seceded = False

    def check_cancellation(self) -> None:
        """Raise if the client has cancelled the task or is gone. Dask does not interrupt a running task."""
        if self._task.state == "cancelled":
            raise distributed.CancelledError

    def wait_for_input(self, path: Path) -> None:
        """Return once another task has created `path`. If its worker has died, it may be queued behind this task."""
        while not path.exists():
            self.check_cancellation()
            if self._worker_state.ready and not self._has_seceded:
                self._has_seceded = True
                distributed.secede()
            time.sleep(POLL_INTERVAL)


@contextmanager
def connect_cluster(workers: int | None, scheduler: str | None) -> Iterator[Cluster]:
    """With a `scheduler`, `workers` is the number of concurrent tasks; by default, one for each worker that it has."""
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise SensordError(f"the number of workers must be from 1 to {MAX_WORKERS}, not {workers}")
    with ExitStack() as stack:
        try:
            address = scheduler or stack.enter_context(
                _start_local_cluster(workers or 1, stack.enter_context(TemporaryDirectory()))
            )
            client = distributed.Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
            stack.enter_context(client).wait_for_workers(1, timeout=CONNECT_TIMEOUT)
        except (OSError, ValueError) as error:
            raise SensordError(f"cannot use the scheduler {scheduler or 'here'}: {error}") from None
        yield Cluster(client, workers or min(len(client.nthreads()), MAX_WORKERS))


class _SchedulerWithoutHttp(distributed.Scheduler):
    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        """Dask serves logs and metrics without authentication even when its dashboard is disabled."""


class _LocalWorker(distributed.Worker):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the process group; the client stops the workers
        super().__init__(*arguments, **options)

    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        """See `_SchedulerWithoutHttp`."""


def _start_local_cluster(worker_count: int, directory: str) -> Any:
    """Any peer of a scheduler or worker can run code on it, so each port requires a certificate made for the run."""
    common = {"host": "127.0.0.1", "protocol": "tls://", "security": distributed.Security.temporary()}
    worker_options = {
        "worker_class": _LocalWorker,
        "nthreads": 1,
        "memory_limit": 0,  # the tables have caps of their own
        "local_directory": directory,
        "silence_logs": logging.CRITICAL,
    }
    return distributed.SpecCluster(
        {index: {"cls": distributed.Nanny, "options": common | worker_options} for index in range(worker_count)},
        {"cls": _SchedulerWithoutHttp, "options": common | {"port": 0, "dashboard": False}},
        security=common["security"],
        silence_logs=logging.ERROR,
    )
