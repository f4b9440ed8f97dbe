"""Executes the instructions that touch only registers.

Floats follow IEEE 754 to nearest, whatever rounding is asked for, except in conversions, on which
integer division relies. That is close enough to take the branches that a GPU would.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce

import numpy as np

from .h100 import WARP
from .memory import Array
from .sass import Instruction, Operand
from .threads import ZERO, Threads, TraceError, from_half, literal, to_half

Semantics = Callable[[Threads, Instruction], None]
SEMANTICS: dict[str, tuple[Semantics, set[str]]] = {}

ROUNDINGS = "FTZ RM RP RZ"
INTEGERS = {f"{s}{8 * n}": f"{k}{n}" for s, k in [("S", "i"), ("U", "u")] for n in [1, 2, 4, 8]}
COMBINERS = {"AND": np.logical_and, "OR": np.logical_or, "XOR": np.logical_xor}
ORDERS: dict[str, Callable[[Array, Array], Array]] = {
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NE": lambda a, b: (a < b) | (a > b),
    "NUM": lambda a, b: (a == a) & (b == b),
}
OPPOSITES = {"LTU": "GE", "LEU": "GT", "GTU": "LE", "GEU": "LT", "EQU": "NE", "NEU": "EQ"}
OPPOSITES["NAN"] = "NUM"
COMPARISONS = " ".join([*ORDERS, *OPPOSITES, *COMBINERS])


def defines(opcodes: str, modifiers: str = "") -> Callable[[Semantics], Semantics]:
    """An instruction with any other modifier is unknown, since that may change its meaning."""

    def register(semantics: Semantics) -> Semantics:
        SEMANTICS.update(dict.fromkeys(opcodes.split(), (semantics, set(modifiers.split()))))
        return semantics

    return register


def choice(i: Instruction, among: Iterable[str], default: str = "") -> str:
    return next((modifier for modifier in i.modifiers if modifier in among), default)


@cache
def with_carries(i: Instruction) -> tuple[list[Operand], list[Operand], list[Operand]]:
    """Returns the carries out, the sources and the carries in."""
    rest = i.operands[1:]
    first = next(k for k, operand in enumerate(rest) if not operand.is_predicate)
    sources = [operand for operand in rest if not operand.is_predicate]
    return list(rest[:first]), sources, list(rest[first + len(sources) :])


def addend(bits: Array, sign: str) -> Array:
    """The adder negates by inverting and adding one, so minus zero carries."""
    return (~bits if sign else bits).astype(np.uint64) + np.uint64(sign == "-")


def write_sum(t: Threads, i: Instruction, terms: list[Array]) -> None:
    carries_out, _, carries_in = with_carries(i)
    total = reduce(np.add, [*terms, *map(t.flag, carries_in)])
    t.write(i.operands[0], total.astype(np.uint32))
    for k, carry in enumerate(carries_out):
        t.write(carry, total >> 32 > k)


def integer(t: Threads, i: Instruction, operand: Operand) -> Array:
    return t.u32(operand).view(np.uint32 if "U32" in i.modifiers else np.int32)


@defines("MOV UMOV S2R S2UR")
def move(t: Threads, i: Instruction) -> None:
    t.write(i.operands[0], t.bits(i.operands[1]))


@defines("CS2R", "32")
def move_pair(t: Threads, i: Instruction) -> None:
    t.write_words(i.operands[0], [t.bits(i.operands[1])] * (1 if i.modifiers else 2))


@defines("R2UR")
def move_to_uniform(t: Threads, i: Instruction) -> None:
    t.write(i.operands[-2], t.bits(i.operands[-1]))


@defines("SEL USEL")
def select(t: Threads, i: Instruction) -> None:
    d, a, b, p = i.operands
    t.write(d, np.where(t.flag(p), t.bits(a), t.bits(b)))


@defines("IADD3 UIADD3 VIADD", "X")
def add(t: Threads, i: Instruction) -> None:
    write_sum(t, i, [addend(t.bits(term), term.sign) for term in with_carries(i)[1]])


@defines("IMAD UIMAD", "MOV IADD SHL U32 WIDE HI X")
def multiply_add(t: Threads, i: Instruction) -> None:
    carries_out, (a, b, c), carries_in = with_carries(i)
    if "WIDE" not in i.modifiers and "HI" not in i.modifiers:
        return write_sum(t, i, [t.u32(a) * t.u32(b), addend(t.bits(c), c.sign)])
    product = (integer(t, i, a).astype(np.int64) * integer(t, i, b)).view(np.uint64)
    term = ~t.wide_bits(c) if c.sign else t.wide_bits(c)
    carry = reduce(np.add, map(t.flag, carries_in), ZERO + (c.sign == "-"))
    total = product + term + carry
    t.write(i.operands[0], total if "WIDE" in i.modifiers else (total >> 32).astype(np.uint32))
    for out in carries_out:
        t.write(out, np.where(carry, total <= product, total < product))


@defines("LEA ULEA", "HI X SX32")
def shift_add(t: Threads, i: Instruction) -> None:
    a, b, *upper, shift = with_carries(i)[1]
    low = t.bits(a)
    if "HI" in i.modifiers:
        high = t.bits(upper[0]) if upper else low.view(np.int32) >> 31
        shifted = ((high.astype(np.uint64) << 32 | low) << t.bits(shift) >> 32).astype(np.uint32)
    else:
        shifted = (low << t.bits(shift)).astype(np.uint32)
    write_sum(t, i, [addend(shifted, a.sign), addend(t.bits(b), b.sign)])


@defines("SHF USHF", "L R W U32 S32 U64 S64 HI")
def funnel_shift(t: Threads, i: Instruction) -> None:
    d, low, by, high = i.operands
    kind = choice(i, INTEGERS)
    most = int(kind[1:])
    shift = t.bits(by) % most if "W" in i.modifiers else np.minimum(t.bits(by), most)
    value: Array = t.bits(high).astype(np.uint64) << 32 | t.bits(low)
    value = value.view(np.int64) if kind[0] == "S" else value
    value = value << shift if "L" in i.modifiers else value >> shift
    t.write(d, (value >> 32 if "HI" in i.modifiers else value).astype(np.uint32))


def truth_table(table: Operand, a: Array, b: Array, c: Array) -> Array:
    rows = [row for row in range(8) if int(table.name, 0) >> row & 1]
    terms = [(a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows]
    return np.asarray(reduce(np.bitwise_or, terms, np.zeros(1, a.dtype)))


@defines("LOP3 ULOP3", "LUT")
def logic(t: Threads, i: Instruction) -> None:
    *nonzero, d, a, b, c, table, also = i.operands
    result = truth_table(table, t.u32(a), t.u32(b), t.u32(c))
    t.write(d, result)
    for predicate in nonzero:
        t.write(predicate, (result != 0) | t.flag(also))


@defines("PLOP3 UPLOP3", "LUT")
def predicate_logic(t: Threads, i: Instruction) -> None:
    flags = [t.flag(operand) for operand in i.operands[2:5]]
    for result, table in zip(i.operands[:2], i.operands[5:], strict=True):
        t.write(result, truth_table(table, *flags))


@defines("PRMT UPRMT")
def permute_bytes(t: Threads, i: Instruction) -> None:
    d, a, selector, b = i.operands
    selectors, permuted = t.bits(selector), ZERO
    for nibbles in set(selectors.tolist()):
        result = ZERO
        for k in range(4):
            nibble = nibbles >> 4 * k
            byte = t.bits(b if nibble & 4 else a) >> 8 * (nibble & 3) & 0xFF
            result = result | ((byte >> 7) * 0xFF if nibble & 8 else byte) << 8 * k
        permuted = (
            result if len(selectors) == 1 else np.where(selectors == nibbles, result, permuted)
        )
    t.write(d, permuted)


@defines("P2R", "B1 B2 B3")
def pack_predicates(t: Threads, i: Instruction) -> None:
    d, _, rest, chosen = i.operands
    shift = 8 * int(choice(i, ["B1", "B2", "B3"], "B0")[1])
    packed = sum((t.flag(Operand(f"P{k}")).astype(np.uint32) << k for k in range(7)), ZERO)
    t.write(d, t.bits(rest) & ~(t.bits(chosen) << shift) | (packed & t.bits(chosen)) << shift)


@defines("R2P")
def unpack_predicates(t: Threads, i: Instruction) -> None:
    _, packed, chosen = i.operands
    bits = t.bits(packed) >> 8 * int(packed.selector[1:] or 0)
    for k in range(7):
        if int(chosen.name, 0) >> k & 1:
            t.write(Operand(f"P{k}"), bits >> k & 1 != 0)


@defines("IABS")
def absolute(t: Threads, i: Instruction) -> None:
    t.write(i.operands[0], np.abs(integer(t, i, i.operands[1])))


@defines("VIMNMX VIADDMNMX", "U32")
def integer_extreme(t: Threads, i: Instruction) -> None:
    *terms, b = (integer(t, i, operand) for operand in i.operands[1:-1])
    a = reduce(np.add, terms)
    t.write(i.operands[0], np.where(t.flag(i.operands[-1]), np.minimum(a, b), np.maximum(a, b)))


@defines("SGXT USGXT", "U32")
def extend(t: Threads, i: Instruction) -> None:
    value = integer(t, i, i.operands[1])
    spare = (32 - np.minimum(t.bits(i.operands[2]), 32)).astype(value.dtype)
    t.write(i.operands[0], value << spare >> spare)


@defines("BMSK UBMSK")
def bit_mask(t: Threads, i: Instruction) -> None:
    d, start, length = i.operands
    t.write(d, (np.uint32(1) << t.bits(length)) - 1 << t.bits(start))


@defines("POPC UPOPC")
def count_bits(t: Threads, i: Instruction) -> None:
    t.write(i.operands[0], np.bitwise_count(t.u32(i.operands[1])).astype(np.uint32))


@defines("BREV UBREV")
def reverse_bits(t: Threads, i: Instruction) -> None:
    bits = t.bits(i.operands[1])
    t.write(i.operands[0], sum(((bits >> k & 1) << 31 - k for k in range(32)), ZERO))


@defines("FLO UFLO", "U32 SH")
def leading_one(t: Threads, i: Instruction) -> None:
    value = integer(t, i, i.operands[-1])
    position = np.frexp(np.where(value < 0, ~value, value))[1] - 1
    if "SH" in i.modifiers:
        position = np.where(position < 0, position, 31 - position)
    t.write(i.operands[0], position)


def compare(i: Instruction, a: Array, b: Array) -> Array:
    unordered = choice(i, OPPOSITES)
    return ~ORDERS[OPPOSITES[unordered]](a, b) if unordered else ORDERS[choice(i, ORDERS)](a, b)


def combine(t: Threads, i: Instruction, result: Array, other: Operand) -> Array:
    if other.name.endswith("T") and not other.sign and "AND" in i.modifiers:
        return result
    return np.asarray(COMBINERS[choice(i, COMBINERS)](result, t.flag(other)))


@defines("ISETP UISETP FSETP DSETP", COMPARISONS + " U32 EX FTZ")
def set_predicates(t: Threads, i: Instruction) -> None:
    p, q, x, y, other, *lower = i.operands
    if i.opcode.endswith("ISETP"):
        a, b = integer(t, i, x), integer(t, i, y)
    else:
        a, b = reals(t, i, [x, y])
    result = compare(i, a, b)
    if lower:  # These are the upper words of 64-bit numbers, whose lower ones break a tie.
        result = np.where(a == b, t.flag(lower[0]), result)
    opposite = None if q.name.endswith("T") else combine(t, i, ~result, other)
    t.write(p, combine(t, i, result, other))
    if opposite is not None:
        t.write(q, opposite)


def reals(t: Threads, i: Instruction, operands: Sequence[Operand]) -> list[Array]:
    return [t.real(operand, "f8" if i.opcode[0] == "D" else "f4") for operand in operands]


@defines("FSET", COMPARISONS + " BF FTZ")
def set_float(t: Threads, i: Instruction) -> None:
    result = combine(t, i, compare(i, *reals(t, i, i.operands[1:3])), i.operands[3])
    t.write(i.operands[0], result.astype(np.float32))


@defines("FSEL", "FTZ")
def select_float(t: Threads, i: Instruction) -> None:
    d, a, b, p = i.operands
    t.write(d, np.where(t.flag(p), t.real(a), t.real(b)))


def operate(opcode: str, values: list[Array]) -> Array:
    if "FMA" in opcode:
        return np.asarray(values[0].astype(np.float64) * values[1] + values[2], values[0].dtype)
    return np.asarray(values[0] + values[1] if "ADD" in opcode else values[0] * values[1])


@defines("FADD FMUL FFMA DADD DMUL DFMA", ROUNDINGS + " SAT M2 M4 M8 D2 D4 D8")
def float_arithmetic(t: Threads, i: Instruction) -> None:
    result = operate(i.opcode, reals(t, i, i.operands[1:]))
    if scale := choice(i, ["M2", "M4", "M8", "D2", "D4", "D8"]):
        result = result * int(scale[1]) if scale[0] == "M" else result / int(scale[1])
    t.write(i.operands[0], np.fmin(np.fmax(result, 0), 1) if "SAT" in i.modifiers else result)


def extreme(t: Threads, i: Instruction, a: Array, b: Array) -> Array:
    least, most = (np.minimum, np.maximum) if "NAN" in i.modifiers else (np.fmin, np.fmax)
    return np.where(t.flag(i.operands[-1]), least(a, b), most(a, b))


@defines("FMNMX", "FTZ NAN")
def float_extreme(t: Threads, i: Instruction) -> None:
    t.write(i.operands[0], extreme(t, i, *reals(t, i, i.operands[1:3])))


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "RCP": np.reciprocal,
    "RSQ": lambda x: 1 / np.sqrt(x),
    "SQRT": np.sqrt,
    "EX2": np.exp2,
    "LG2": np.log2,
    "TANH": np.tanh,
    "SIN": lambda turns: np.sin(2 * np.pi * turns),
    "COS": lambda turns: np.cos(2 * np.pi * turns),
}


@defines("MUFU", " ".join(FUNCTIONS) + " RCP64H RSQ64H")
def special_function(t: Threads, i: Instruction) -> None:
    (d, x), name = i.operands, i.modifiers[0]
    if name in FUNCTIONS:
        return t.write(d, FUNCTIONS[name](t.real(x)))
    # These two take and give the upper word of an f64.
    upper = (t.bits(x).astype(np.uint64) << 32).view(np.float64) if "R" in x.name else None
    result = FUNCTIONS[name[:3]](literal(x.name, "f8") if upper is None else t.signed(x, upper))
    t.write(d, (result.view(np.uint64) >> 32).astype(np.uint32))


@defines("FCHK")
def check_division(t: Threads, i: Instruction) -> None:
    """No division takes its slow path, which is for extreme exponents."""
    t.write(i.operands[0], np.array([False]))


def to_integral(i: Instruction, values: Array) -> Array:
    ways = {"TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil, "": np.rint}
    return np.asarray(ways[choice(i, ways)](values))


@defines("FRND", "FTZ TRUNC FLOOR CEIL F64")
def round_float(t: Threads, i: Instruction) -> None:
    dtype = "f8" if "F64" in i.modifiers else "f4"
    t.write(i.operands[0], to_integral(i, t.real(i.operands[1], dtype)))


@defines("F2I", " ".join(INTEGERS) + " F64 FTZ NTZ TRUNC FLOOR CEIL")
def float_to_integer(t: Threads, i: Instruction) -> None:
    dtype = np.dtype(INTEGERS[choice(i, INTEGERS, "S32")])
    values = to_integral(i, t.real(i.operands[1], "f8" if "F64" in i.modifiers else "f4"))
    limits = np.iinfo(dtype)
    result = np.clip(np.nan_to_num(values.astype(np.longdouble)), limits.min, limits.max)
    t.write(i.operands[0], result.astype(f"{dtype.kind}{max(dtype.itemsize, 4)}"))


@defines("I2F I2FP", " ".join(INTEGERS) + " F32 F64 RP RZ")
def integer_to_float(t: Threads, i: Instruction) -> None:
    d, x = i.operands
    dtype = np.dtype(INTEGERS[choice(i, INTEGERS, "S32")])
    bits = t.wide_bits(x) if dtype.itemsize == 8 else t.bits(x)
    exact = (bits >> 8 * dtype.itemsize * int(x.selector[1:] or 0)).astype(dtype)
    result = exact.astype("f8" if "F64" in i.modifiers else "f4")
    error = result.astype(np.longdouble) - exact
    if "RP" in i.modifiers:
        result = np.where(error < 0, np.nextafter(result, np.inf), result)
    if "RZ" in i.modifiers:
        result = np.where(error * result > 0, np.nextafter(result, 0), result)
    t.write(d, result)


@defines("F2F", "F16 BF16 F32 F64 " + ROUNDINGS)
def convert_float(t: Threads, i: Instruction) -> None:
    to, source = (modifier for modifier in i.modifiers if modifier[-1].isdigit())
    values = t.real(i.operands[1], {"F32": "f4", "F64": "f8"}[source])
    if to.endswith("16"):
        return t.write(i.operands[0], to_half(values, to == "BF16"))
    t.write(i.operands[0], values.astype("f4" if to == "F32" else "f8"))


@defines("F2FP", "F16 BF16 F32 PACK_AB")
def pack_halves(t: Threads, i: Instruction) -> None:
    high, low = (to_half(t.real(x), "BF16" in i.modifiers) for x in i.operands[1:])
    t.write(i.operands[0], high << 16 | low)


def halves(t: Threads, i: Instruction, operands: Sequence[Operand]) -> list[list[Array]]:
    """Returns the operands' low halves and high halves. A literal is two numbers, high first."""
    pairs, rest = [], iter(operands)
    for x in rest:
        if "R" in x.name:
            parts = [int(half[1]) for half in (x.selector or "H1_H0").split("_")]
            bits = [t.bits(x) >> 16 * part & 0xFFFF for part in parts]
            pairs.append([t.signed(x, from_half(b, "BF16_V2" in i.modifiers)) for b in bits])
        else:
            pairs.append([literal(x.name, "f4"), literal(next(rest).name, "f4")])
    return [[pair[1] for pair in pairs], [pair[0] for pair in pairs]]


def write_halves(t: Threads, i: Instruction, results: Iterable[Array]) -> None:
    low, high = (to_half(result, "BF16_V2" in i.modifiers) for result in results)
    t.write(i.operands[0], high << 16 | low)


@defines("HADD2 HMUL2 HFMA2", "MMA BF16_V2 F32")
def half_arithmetic(t: Threads, i: Instruction) -> None:
    results = [operate(i.opcode, values) for values in halves(t, i, i.operands[1:])]
    if "F32" in i.modifiers:
        return t.write(i.operands[0], results[0])
    write_halves(t, i, results)


@defines("HMNMX2", "BF16_V2 NAN")
def half_extreme(t: Threads, i: Instruction) -> None:
    write_halves(t, i, [extreme(t, i, a, b) for a, b in halves(t, i, i.operands[1:-1])])


@defines("HSETP2", COMPARISONS + " BF16_V2")
def set_half_predicates(t: Threads, i: Instruction) -> None:
    sides = halves(t, i, i.operands[2:-1])
    results = [combine(t, i, compare(i, a, b), i.operands[-1]) for a, b in sides]
    for predicate, result in zip(i.operands, results, strict=False):
        t.write(predicate, result)


@defines("HMMA", "16816 F32 BF16")
def multiply_matrices(t: Threads, i: Instruction) -> None:
    """Each register, or pair of sums, is a lane's two neighbours in a matrix of 8 by 8."""
    d, a, b, c = i.operands
    if i.modifiers[:2] != ("16816", "F32"):
        raise TraceError("this shape is not known")
    words = [t.bits(a, k) for k in range(4)] + [t.bits(b, k) for k in range(2)]
    pairs = [[from_half(w >> by & 0xFFFF, "BF16" in i.modifiers) for by in [0, 16]] for w in words]
    if all(len(word) == 1 for word in words) and all(low == high for low, high in pairs):
        # Each matrix of the filler has one value.
        a0, a1, a2, a3, b0, b1 = (low for low, _ in pairs)
        terms = [8 * (left * b0 + right * b1) for left, right in [(a0, a2), (a1, a3)] for _ in "01"]
    else:
        a0, a1, a2, a3, b0, b1 = (
            np.stack([t.each(low), t.each(high)], 1).reshape(-1, 8, 8) for low, high in pairs
        )
        bands = [left @ b0.mT + right @ b1.mT for left, right in [(a0, a2), (a1, a3)]]
        terms = [band.ravel()[k::2] for band in bands for k in range(2)]
    sums = [t.bits(c, k).view(np.float32) + term for k, term in enumerate(terms)]
    t.write_words(d, [total.view(np.uint32) for total in sums])


def ballot(votes: Array) -> Array:
    """Packs a last axis of 32 bools."""
    return np.packbits(votes, axis=-1, bitorder="little").view(np.uint32).ravel()


@defines("SHFL", "IDX UP DOWN BFLY")
def shuffle(t: Threads, i: Instruction) -> None:
    p, d, value, b, c = i.operands
    lane, step = t.lane.view(np.int32), t.bits(b).view(np.int32) & 31
    segment, clamp = t.bits(c).view(np.int32) >> 8 & 31, t.bits(c).view(np.int32) & 31
    bound = lane & segment | clamp & ~segment
    sources = {"IDX": lane & segment | step & ~segment, "UP": lane - step, "DOWN": lane + step}
    source = sources.get(i.modifiers[0], lane ^ step)
    valid = source >= bound if "UP" in i.modifiers else source <= bound
    t.write(d, t.each(t.bits(value))[t.index + np.where(valid, source - lane, 0)])
    t.write(p, valid)


@defines("VOTE VOTEU", "ANY ALL")
def vote(t: Threads, i: Instruction) -> None:
    *register, p, voter = i.operands
    ayes, present = ballot(t.by_warp(t.flag(voter) & t.active)), ballot(t.by_warp(t.active))
    for d in register:
        t.write(d, np.repeat(ayes, WARP))
    t.write(p, np.repeat(ayes != 0 if "ANY" in i.modifiers else ayes == present, WARP))


@defines("MATCH", "ANY U64")
def match(t: Threads, i: Instruction) -> None:
    d, x = i.operands
    values = t.by_warp(t.wide_bits(x) if "U64" in i.modifiers else t.bits(x))
    t.write(d, ballot((values[:, :, None] == values[:, None]) & t.by_warp(t.active)[:, None]))


@defines("REDUX", "SUM MIN MAX OR XOR S32")
def reduce_warp(t: Threads, i: Instruction) -> None:
    dtype = np.int32 if "S32" in i.modifiers else np.uint32
    folds: dict[str, tuple[np.ufunc, int]] = {
        "SUM": (np.add, 0),
        "MIN": (np.minimum, np.iinfo(dtype).max),
        "MAX": (np.maximum, np.iinfo(dtype).min),
        "OR": (np.bitwise_or, 0),
        "XOR": (np.bitwise_xor, 0),
        "": (np.bitwise_and, ~dtype(0).item() if dtype is np.int32 else 2**32 - 1),
    }
    fold, identity = folds[choice(i, folds)]
    values = np.where(t.active, t.bits(i.operands[1]).view(dtype), identity)
    t.write(i.operands[0], np.repeat(fold.reduce(t.by_warp(values), axis=1, dtype=dtype), WARP))


@defines(
    "NOP DEPBAR LDGDEPBAR MEMBAR ERRBAR CGAERRBAR YIELD ENDCOLLECTIVE",
    "LE SC ALL GPU CTA",
)
def wait(_t: Threads, _i: Instruction) -> None:
    """The tracer finishes each instruction before the next, so there is nothing to wait for."""


def execute(t: Threads, i: Instruction) -> None:
    semantics, modifiers = SEMANTICS.get(i.opcode, (None, set()))
    if semantics is None or not modifiers.issuperset(i.modifiers):
        raise TraceError("this instruction is not known")
    semantics(t, i)
