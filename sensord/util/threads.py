"""Iterators that run pipeline stages in threads. Kernels release the GIL, so the stages use several cores."""

from collections import deque
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from threading import Event, Lock, Semaphore, Thread
from typing import Any

_END = object()


def prefetch_in_thread[Item](items: Iterable[Item], depth: int = 1) -> Iterator[Item]:
    """Yield `items`, producing up to `depth` in advance in a thread. Exceptions are re-raised in order.

    The item that is being produced counts towards `depth`, since a batch of packets takes tens of megabytes.
    """
    results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    free_slots, cancelled = Semaphore(depth), Event()

    def produce_items() -> None:
        try:
            iterator = iter(items)
            while free_slots.acquire() and not cancelled.is_set():
                results.put((next(iterator), None))
        except StopIteration:
            results.put((_END, None))
        except BaseException as error:
            results.put((_END, error))

    Thread(target=produce_items, daemon=True).start()
    try:
        while (result := results.get())[0] is not _END:
            free_slots.release()
            yield result[0]
        if result[1]:
            raise result[1]
    finally:
        cancelled.set()
        free_slots.release()


def broadcast_items[Item](items: Iterable[Item], reader_count: int) -> list[Iterator[Item]]:
    """A thread-safe `itertools.tee`. Queues are unbounded, so the caller must keep the readers synchronised."""
    source, lock = iter(items), Lock()
    queues: list[deque[Any]] = [deque() for _ in range(reader_count)]

    def read_items(own_queue: deque[Any]) -> Iterator[Item]:
        while True:
            if not own_queue:
                with lock:
                    if not own_queue:  # no other reader has fetched it meanwhile
                        item = next(source, _END)
                        for queue in queues:
                            queue.append(item)
            if own_queue[0] is _END:
                return
            yield own_queue.popleft()

    return [read_items(queue) for queue in queues]
