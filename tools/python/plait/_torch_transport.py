"""Carries Plait's messages between the ranks of a `torch.distributed` group."""

import contextlib
import datetime
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from plait import _core

FIRST_TAG = 0x504C0000  # The caller's own sends are unlikely to have these tags.
# Each tag has at most this many waiting threads in each direction, whatever the number of ranks.
LANES = 4
# A wait that times out closes all of Gloo's connections, so Plait keeps the time itself.
FOREVER = datetime.timedelta(days=365)


def _backends(group: dist.ProcessGroup) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def timeout_of(group: dist.ProcessGroup) -> datetime.timedelta:
    for backend in _backends(group):
        with contextlib.suppress(AttributeError, RuntimeError):  # A backend may have no options.
            return datetime.timedelta(seconds=backend.options._timeout.total_seconds())
    return datetime.timedelta(minutes=30)


def _connector(group: dist.ProcessGroup) -> Callable[[], Any]:
    """Returns a function that gives the group's Gloo backend, and does not keep the group alive.

    NCCL takes neither tags nor the host's memory, so a group without Gloo gets one for the purpose.
    """
    for backend in _backends(group):
        if isinstance(backend, dist.ProcessGroupGloo):
            return lambda found=backend: found  # type: ignore[misc]
    store, rank, size = group.get_group_store(), group.rank(), group.size()
    timeout = timeout_of(group)

    def connect() -> Any:
        # A group that is made again may find the keys of its predecessor in the store.
        attempt = store.add(f"plait/attempts/{rank}", 1)
        own_keys = dist.PrefixStore(f"plait/{attempt}", store)
        return dist.ProcessGroupGloo(own_keys, rank, size, timeout)

    return connect


class Transport:
    """Serves a queue of messages.

    Gloo tells that a message has completed only by ending a wait, which cannot be interrupted. So
    one thread posts the messages, and others wait for them.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.messages = _core.MessageQueue()
        self._gloo: Any = None
        self._lanes: dict[tuple[bool, int, int], queue.SimpleQueue[Any]] = {}
        self._threads: list[threading.Thread] = []
        self._in_flight: set[_core.Message] = set()
        self._start(self._post, _connector(group))

    def _start(self, work: Callable[[Any], None], argument: object) -> None:
        thread = threading.Thread(target=work, args=[argument], name="plait.torch", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _post(self, connect: Callable[[], Any]) -> None:
        while (message := self.messages.take()) is not None:
            try:
                self._gloo = self._gloo or connect()
                data = torch.empty(0, dtype=torch.uint8, device="cpu")
                if message.bytes > 0:
                    data = torch.frombuffer(message.memory(), dtype=torch.uint8)
                post = self._gloo.recv if message.incoming else self._gloo.send
                work = post([data], message.peer, FIRST_TAG + message.tag)
                self._in_flight.add(message)
                self._lane_of(message).put((message, work))
            except Exception as error:
                self.messages.finish(message, str(error))
        for lane in self._lanes.values():
            lane.put(None)

    def _lane_of(self, message: _core.Message) -> queue.SimpleQueue[Any]:
        key = message.incoming, message.tag, message.peer % LANES
        if key not in self._lanes:
            self._lanes[key] = queue.SimpleQueue()
            self._start(self._wait, self._lanes[key])
        return self._lanes[key]

    def _wait(self, lane: queue.SimpleQueue[Any]) -> None:
        for message, work in iter(lane.get, None):
            fault = None
            try:
                work.wait(FOREVER)
            except Exception as error:
                fault = str(error)
            self._in_flight.remove(message)
            self.messages.finish(message, fault)

    def close(self) -> None:
        """Ends the threads, since one that woke in Gloo while Python exits would abort it."""
        self.messages.close()
        self._join(self._threads[:1])
        # The only way to end an abandoned wait is to let another one time out.
        for peer in {message.peer for message in list(self._in_flight)}:
            with contextlib.suppress(RuntimeError):
                data = torch.empty(1, device="cpu")
                self._gloo.recv([data], peer, FIRST_TAG - 1).wait(datetime.timedelta(seconds=0.001))
        self._join(self._threads[1:])
        self._gloo = None

    @staticmethod
    def _join(threads: list[threading.Thread]) -> None:
        for thread in threads:
            # The garbage collector may close the transport on any thread.
            if thread is not threading.current_thread():
                thread.join(timeout=1)
