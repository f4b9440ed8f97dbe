"""The registers of some blocks' threads. Each is an array with an element for every thread."""

import re
import struct
from dataclasses import dataclass
from functools import cache

import numpy as np

from .h100 import WARP
from .memory import Array, gather
from .sass import Kernel, Operand

# These are the upper halves of generic addresses that are not in global memory.
SHARED_WINDOW, LOCAL_WINDOW, ARGUMENT_WINDOW = 1, 2, 3
# An sm_90 block's own shared memory starts after this much of the system's.
RESERVED_SHARED_BYTES = 1024

ZERO = np.zeros(1, np.uint32)


class TraceError(Exception):
    """The tracer cannot tell what the GPU would do."""


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    width: int
    height: int
    shared_bytes: int
    arguments: bytes

    @property
    def threads(self) -> int:
        return self.width * self.height

    def constant_bank(self) -> bytes:
        """Returns bank 0, as the driver fills it."""
        bank = bytearray(self.kernel.arguments_end - len(self.arguments))
        struct.pack_into("<6I", bank, 0, self.width, self.height, 1, self.blocks, 1, 1)
        struct.pack_into("<4I", bank, 0x18, 0, SHARED_WINDOW, 0, LOCAL_WINDOW)
        struct.pack_into("<2I", bank, 0x28, self.kernel.stack_bytes, self.shared_bytes)
        struct.pack_into("<2I", bank, 0x198, len(bank), ARGUMENT_WINDOW)
        return bytes(bank) + self.arguments


@cache
def following(name: str, steps: int) -> str:
    """Returns the name of a later register of a pair or a quad."""
    kind = name.rstrip("0123456789")
    return name if kind == name else f"{kind}{int(name[len(kind) :]) + steps}"


@cache
def literal(text: str, dtype: str) -> Array:
    if dtype == "u4":
        return np.array([int(text, 0) % 2**32], dtype)
    return np.array([float(re.sub("[QS]NAN", "nan", text))], dtype)


def from_half(bits: Array, bfloat: bool) -> Array:
    if bfloat:
        return (bits << 16).view(np.float32)
    return bits.astype(np.uint16).view(np.float16).astype(np.float32)


def to_half(values: Array, bfloat: bool) -> Array:
    if not bfloat:
        return values.astype(np.float16).view(np.uint16).astype(np.uint32)
    bits = values.astype(np.float32).view(np.uint32)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


class Threads:
    """An array of one element stands for a value that all threads share. Uniform registers are
    kept for each thread like the others, which the compiler's use of them cannot tell apart."""

    def __init__(self, launch: Launch, blocks: Array) -> None:
        self.count = len(blocks) * launch.threads
        self.index = np.arange(self.count)
        self.slot, thread = np.divmod(self.index, launch.threads)  # A slot holds one block.
        self.lane = (thread % WARP).astype(np.uint32)
        self.active = np.ones(self.count, bool)
        self.live = self.active  # These threads have not exited.
        self._all_active = True
        self.banks = {
            number: np.frombuffer(bank + bytes(-len(bank) % 16), np.uint8)
            for number, bank in {0: launch.constant_bank(), **launch.kernel.constants}.items()
        }
        own = np.uint32(1) << self.lane
        special = {
            "SR_TID.X": thread % launch.width,
            "SR_TID.Y": thread // launch.width,
            "SR_CTAID.X": blocks[self.slot],
            "SR_LANEID": self.lane,
            "SR_EQMASK": own,
            "SR_LTMASK": own - 1,
            "SR_LEMASK": 2 * own - 1,
            "SR_GTMASK": ~(2 * own - 1),
            "SR_GEMASK": ~(own - 1),
            "SR_SWINHI": ZERO + SHARED_WINDOW,
            "SR_LWINHI": ZERO + LOCAL_WINDOW,
        }
        zeros = ["RZ", "URZ", "SRZ", "SR_TID.Z", "SR_CTAID.Y", "SR_CTAID.Z", "SR_CgaCtaId"]
        self._values: dict[str, Array] = {
            **{name: value.astype(np.uint32) for name, value in special.items()},
            **dict.fromkeys([*zeros, *(f"{u}R{i}" for u in ["", "U"] for i in range(255))], ZERO),
            **{f"{u}P{i}": np.array([i == "T"]) for u in ["", "U"] for i in "0123456T"},
        }

    def activate(self, mask: Array) -> None:
        """Only these threads' registers are written from now on."""
        self.active, self._all_active = mask, bool((mask == self.live).all())

    def each(self, values: Array) -> Array:
        return values if len(values) == self.count else np.repeat(values, self.count)

    def by_warp(self, values: Array) -> Array:
        return self.each(values).reshape(-1, WARP)

    def bits(self, operand: Operand, word: int = 0) -> Array:
        """Returns one word of an operand, without its sign."""
        value = self._values.get(following(operand.name, word) if word else operand.name)
        if value is not None:
            return value
        if operand.name.startswith("c["):
            return self.constant(operand, 4 + 4 * word)[word]
        value = literal(operand.name, "u4")
        return value if word == 0 else (value.view(np.int32) >> 31).view(np.uint32)

    def wide_bits(self, operand: Operand) -> Array:
        return np.asarray(self.bits(operand, 1).astype(np.uint64) << 32 | self.bits(operand))

    def u32(self, operand: Operand) -> Array:
        bits = self.bits(operand)
        return bits if not operand.sign else -bits if operand.sign == "-" else ~bits

    def flag(self, operand: Operand) -> Array:
        value = self._values[operand.name]
        return ~value if operand.sign else value

    def real(self, operand: Operand, dtype: str = "f4") -> Array:
        if operand.name not in self._values and not operand.name.startswith("c["):
            return literal(operand.name, dtype)
        bits = self.bits(operand) if dtype == "f4" else self.wide_bits(operand)
        return self.signed(operand, bits.view(dtype))

    @staticmethod
    def signed(operand: Operand, values: Array) -> Array:
        values = np.abs(values) if operand.absolute else values
        return -values if operand.sign else values

    def address(self, operand: Operand) -> Array:
        """Returns the sum in the last brackets, as of `desc[UR4][R2.64+0x10]`."""
        total = np.zeros(1, np.int64)
        inside = operand.name.rpartition("[")[2].rstrip("]")
        for term in inside.split("+"):
            name, _, width = term.partition(".")
            if name not in self._values:
                total = total + int(name, 0)
            elif width == "64" or (name.startswith("U") and ".U32" in inside):
                total = total + self.wide_bits(Operand(name)).view(np.int64)
            elif width in ["", "U32"]:
                total = total + self._values[name]
            else:
                raise TraceError(f"the address {term} is not known")
        return total if "desc" in operand.name or ".64" in inside else total % 2**32

    def constant(self, operand: Operand, width: int) -> list[Array]:
        bank = self.banks[int(operand.name[2 : operand.name.index("]")], 0)]
        offsets = self.address(operand)
        # The compiler may load ahead, past the end of an array, what it will not use.
        return gather(bank, np.minimum(offsets, len(bank) - width), width)

    def write(self, operand: Operand, values: Array) -> None:
        """Values of eight bytes fill a pair of registers."""
        if values.itemsize == 8:
            bits = values.view(np.uint64)
            self.write_words(operand, [bits.astype(np.uint32), (bits >> 32).astype(np.uint32)])
        else:
            self._assign(operand.name, values if operand.is_predicate else values.view(np.uint32))

    def write_words(self, operand: Operand, words: list[Array]) -> None:
        for i, word in enumerate(words):
            self._assign(following(operand.name, i), word)

    def _assign(self, name: str, values: Array) -> None:
        if name[-1] not in "ZT":
            old = self._values[name]
            self._values[name] = values if self._all_active else np.where(self.active, values, old)
