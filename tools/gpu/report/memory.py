"""Global memory, of which the tracer knows only the parts that it is given or has computed."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Unknown memory reads as this: 1.002 in f32, 1 in bf16 and 1.875 in f16. Such values keep
# divisions, roots and exponentials on their common paths.
FILLER = 0x3F803F80
CHUNK = 256  # Buffers start at multiples of this, so no two share a chunk.


def lazy_zeros(count: int) -> Array:
    no_reserve = 0x4000
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve
    return np.frombuffer(mmap.mmap(-1, count, flags), np.uint8)


def gather(memory: Array, offsets: Array, width: int) -> list[Array]:
    """Returns the registers that aligned loads of `width` bytes fill."""
    unit = min(width, 4)
    first = offsets // unit
    return [memory.view(f"u{unit}")[first + i].astype(np.uint32) for i in range(width // unit)]


def scatter(memory: Array, offsets: Array, width: int, words: list[Array]) -> None:
    unit = min(width, 4)
    for i, word in enumerate(words):
        memory.view(f"u{unit}")[offsets // unit + i] = word


class GlobalMemory:
    """Addresses are taken modulo the size of an emulated GPU's region."""

    SIZE = 32 << 30

    def __init__(self) -> None:
        self._bytes = lazy_zeros(self.SIZE)
        self._known = lazy_zeros(self.SIZE // CHUNK).view(bool)

    def view(self, address: int, count: int) -> Array:
        return self._bytes[address % self.SIZE :][:count]

    def give(self, address: int, data: bytes) -> None:
        self.view(address, len(data))[:] = np.frombuffer(data, np.uint8)
        self._chunks(address, address + len(data))[:] = True

    def forget(self, begin: int, end: int) -> None:
        chunks = self._chunks(begin, end)
        chunks[chunks] = False

    def knows(self, addresses: Array) -> Array:
        return np.asarray(self._known[addresses % self.SIZE // CHUNK])

    def load(self, addresses: Array, width: int) -> list[Array]:
        known = self.knows(addresses)
        filler = FILLER & (256**width - 1)
        words = [np.full(len(addresses), filler, np.uint32) for _ in range(-(-width // 4))]
        if known.any():
            found = gather(self._bytes, addresses[known] % self.SIZE, width)
            for word, values in zip(words, found, strict=True):
                word[known] = values
        return words

    def store(self, addresses: Array, width: int, words: list[Array]) -> None:
        scatter(self._bytes, addresses % self.SIZE, width, words)
        self._known[addresses % self.SIZE // CHUNK] = True

    def _chunks(self, begin: int, end: int) -> Array:
        return self._known[begin % self.SIZE // CHUNK : (end - 1) % self.SIZE // CHUNK + 1]
