"""Generates text with a language model."""

import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from plait import _core
from plait.batcher import Batcher
from plait.graph import whole
from plait.session import Session, run_settings
from plait.var import as_list


def _as_tokens(tokens: Sequence[int] | npt.NDArray[Any]) -> list[int]:
    array = np.asarray(tokens)
    if array.size and (array.dtype.kind not in "iu" or array.shape[:-1] not in [(), (1,)]):
        raise ValueError(f"expected the integer tokens of one text, not {array.dtype}{array.shape}")
    return list(array.ravel().tolist())


class Generator:
    """One conversation: its tokens, and their cache on the devices of a session.

    The session needs `for_generation=True`, and any number of generators may share it. The cache
    has room for `capacity` tokens, and one run reads at most `chunk` tokens of a prompt.
    Generators that are given one `Batcher` share their steps, and get the same tokens as alone.
    """

    def __init__(self, model: Session | Batcher, *, capacity: int = 2048, chunk: int = 256) -> None:
        if isinstance(model, Batcher):
            self._generator = _core.Generator(model._batcher, capacity, chunk)
        else:
            self._generator = _core.Generator(model._session, capacity, chunk)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a generator cannot be copied; append its tokens to a new one")

    def generate(
        self,
        prompt: Sequence[int] | npt.NDArray[Any],
        new_tokens: int,
        *,
        stop_tokens: int | Collection[int] = (),
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
        timeout: float | None = None,
        stop: _core.Stop | None = None,
    ) -> Iterator[int]:
        """Adds the prompt to the conversation, and yields each new token as it comes.

        It ends after `new_tokens`, or after one of `stop_tokens`. At temperature 0 the likeliest
        token is chosen, and otherwise the draws are random unless you give a `seed`. `timeout` is
        for each token. If no token comes, the conversation is left as it was.
        """
        if new_tokens < 0:
            raise ValueError(f"new_tokens cannot be {new_tokens}")
        seed = secrets.randbits(64) if seed is None else int(seed) % 2**64
        sampling = _core.Sampling(temperature, whole("top_k", top_k), top_p, seed)
        ends = set(_as_tokens(as_list(stop_tokens)))
        return self._continue(
            _as_tokens(prompt), new_tokens, ends, sampling, run_settings(timeout, stop)
        )

    def _continue(
        self,
        prompt: list[int],
        new_tokens: int,
        stop_tokens: set[int],
        sampling: _core.Sampling,
        settings: _core.RunSettings | None,
    ) -> Iterator[int]:
        for count in range(new_tokens):
            before = len(self.tokens)
            try:
                if count == 0:
                    self._generator.append(prompt)
                token = self._generator.next(sampling, settings)
            except BaseException:
                # An interrupt may arrive after the token was chosen, but the caller never got it.
                self.truncate(before)
                raise
            yield token
            if token in stop_tokens:
                return

    def append(self, tokens: Sequence[int] | npt.NDArray[Any]) -> None:
        """Adds tokens to the conversation. They are read when the next one is generated."""
        self._generator.append(_as_tokens(tokens))

    def truncate(self, count: int) -> None:
        """Forgets all but the first `count` tokens, and keeps the cache of those."""
        self._generator.truncate(count)

    @property
    def tokens(self) -> list[int]:
        return self._generator.tokens()

    @property
    def logits(self) -> npt.NDArray[np.float32]:
        """The scores from which the last token was chosen."""
        return np.asarray(self._generator.logits())
