"""Joins the requests of many callers into runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from plait import _core
from plait.session import Session, check_timeout, run_settings
from plait.var import as_list


class Request:
    """A request that was submitted. Dropping it cancels it."""

    def __init__(self, request: _core.Request, names: list[str]) -> None:
        self._request = request
        self._names = names

    def result(self, *, stop: _core.Stop | None = None) -> dict[str, Any]:
        """Waits for the outputs, or raises the request's error. Ctrl-C or `stop` cancels it."""
        outputs = self._request.result(run_settings(stop=stop))
        return {name: outputs[name] for name in self._names}

    def done(self) -> bool:
        return self._request.done()

    def cancel(self) -> None:
        self._request.cancel()


class Batcher:
    """Runs waiting requests together, without padding. On the CPU, no bit of an answer changes.

    Args:
        session: The model. Any number of threads may submit requests to it.
        budget: Bounds the memory of runs and of conversations, together with other batchers that
            have it. An answer that is complete is yours, and does not count.
        max_rows: The rows, or tokens, that share one run. A larger request runs in pieces.
        max_running: The runs in progress at once. The default is as many as the threads allow.
        max_waiting: A request that finds this many others waiting raises `RuntimeError`.
    """

    def __init__(
        self,
        session: Session,
        *,
        budget: _core.MemoryBudget | None = None,
        max_rows: int | None = None,
        max_running: int | None = None,
        max_waiting: int | None = None,
    ) -> None:
        options = _core.BatcherOptions()
        options.budget = budget
        limits = {"max_rows": max_rows, "max_running": max_running, "max_waiting": max_waiting}
        for name, limit in limits.items():
            if limit is not None:
                setattr(options, name, limit)
        self.session = session
        self._budgeted = budget is not None
        self._batcher = _core.Batcher(session._session, options)
        self._inputs = {each.name for each in session.inputs}

    def submit(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        dims: Mapping[str, int] = {},
        timeout: float | None = None,
    ) -> Request:
        """Queues a copy of the inputs, and returns at once. The timeout counts from now."""
        if unknown := [name for name in inputs if name not in self._inputs]:
            raise ValueError(
                f'there is no input "{unknown[0]}"; the inputs are {sorted(self._inputs)}'
            )
        check_timeout(timeout)
        names = self.session._names if outputs is None else as_list(outputs)
        if not names:
            raise ValueError("no output is asked for")
        request = _core.Request(
            self._batcher, dict(inputs), names, dict(dims), timeout, self._budgeted
        )
        return Request(request, names)

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        dims: Mapping[str, int] = {},
        timeout: float | None = None,
        stop: _core.Stop | None = None,
    ) -> dict[str, Any]:
        """Submits a request, and waits for its outputs."""
        return self.submit(inputs, outputs, dims=dims, timeout=timeout).result(stop=stop)

    def stats(self) -> _core.BatcherStats:
        return self._batcher.stats()
