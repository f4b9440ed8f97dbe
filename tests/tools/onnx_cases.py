"""A case, or several, for each ONNX operator that Plait reads."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch.nn import functional

FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "uint8")
DTYPES = (*FLOATS, *INTEGERS, "bool")


@dataclass(frozen=True)
class Typed:
    """A fed input that has a dtype of its own."""

    dtype: str
    shape: tuple


@dataclass
class Case:
    op: str
    # A tuple is the shape of a fed input of the dtype under test, and an array is a constant.
    inputs: list
    # The same in PyTorch, from the fed inputs. It gives the gradients.
    twin: Callable | None
    attributes: dict
    outputs: int = 1
    dtypes: tuple = DTYPES  # Of these, it runs in those that the specification allows.
    sums: bool = False  # Whether terms may cancel, so that errors scale with the largest result.
    floor: float = 2e-38  # Below this, the references have no digits.
    # The twin replaces ONNX Runtime if this is true of an input. The reasons are given below.
    departs: Callable = lambda x: False
    # The references multiply elements that take no part by 0, which turns an infinite one into NaN.
    # This names the results, "values" or "gradients", in which a NaN of theirs is not asked for.
    stray_nans: str = ""


def case(op, inputs, twin=None, **options):
    """The options that are not fields of a case are the node's attributes."""
    inputs = [np.array(x, "i8") if isinstance(x, list | int) else x for x in inputs]
    own = {field.name: options.pop(field.name) for field in fields(Case) if field.name in options}
    return Case(op, inputs, twin, options, **own)


def always(x):
    return True


def is_integer(x):
    return x.dtype.kind in "iu"


def is_special(x):
    return not np.isfinite(x).all()


# These are the ways in which ONNX Runtime departs from the specification.
# It drops a NaN in Erf, in a bound of Clip, and in reductions that compare.
DROPS_NAN = is_special
# It computes integers by way of floats, which neither wrap nor keep all their digits.
VIA_FLOATS = is_integer
# Its activations are accurate next to 1, and so have few digits where they are small.
LOSES_TAILS = always
# In Attention, it does not give zeros for a query that sees no key, nor pad a short mask.
MISSES_MASKS = always
MISSES_INFINITE_SCORES = is_special

X, PAIR, CUBE = (8, 7), [(8, 7), (8, 7)], (3, 4, 5)
BROADCAST = [(3, 1, 5), (4, 5)]
LOWEST, HIGHEST = np.iinfo("i8").min, np.iinfo("i8").max
PICKS = np.random.default_rng(0).integers(-3, 3, (2, 4, 2))
ORDER = np.random.default_rng(0).random((2, 4, 5)).argsort()[..., :2]


def clip_below(dtype):
    """The missing bound is the largest finite value."""
    largest = torch.finfo(getattr(torch, dtype)).max
    return lambda x, low: torch.clamp(x, low, x.new_tensor(largest))


def last_place(choose):
    return lambda x: x.shape[1] - 1 - choose(x.flip(1), 1, keepdim=True)


def layer_norm(x, scale, bias=0, axes=1):
    return functional.layer_norm(x, x.shape[-axes:]) * scale + bias


def statistics(x, scale):
    rstd = (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
    return layer_norm(x, scale), x.mean(-1, keepdim=True), rstd


def rms_norm(x, scale):
    return (x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(scale.dtype) * scale


def attention(q, k, v, mask=None, causal=False, cap=0):
    dtype, q = q.dtype, q.double()
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).double() for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if cap:
        scores = cap * torch.tanh(scores / cap)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        bias = torch.where(mask, 0, -torch.inf).to(q.dtype) if mask.dtype == torch.bool else mask
        bias = functional.pad(bias, (0, k.shape[2] - bias.shape[-1]), value=-torch.inf)
        scores = torch.where(bias == -torch.inf, bias, scores + bias)
    # A hidden key has no effect, even if it or its value is not finite.
    weights = torch.ops.aten._safe_softmax(scores, -1)
    y = torch.where(scores[..., None] == -torch.inf, 0, weights[..., None] * v[:, :, None]).sum(-2)
    # As in FlashAttention, the scores' gradient uses the rounded result. A term of 0 models that.
    rounding = (y - y.to(dtype)).detach().nan_to_num(0, 0, 0)
    shifts = torch.where(scores.isfinite(), weights.detach() * (scores - scores.detach()), 0)
    return (
        y.to(dtype) if dtype == torch.float64 else (y + rounding * shifts.sum(-1, True)).to(dtype)
    )


def attention_case(inputs, twin=attention, departs=MISSES_INFINITE_SCORES, **options):
    return case("Attention", inputs, twin, departs=departs, stray_nans="gradients", **options)


def cached_attention(q, k, v, past_k, past_v):
    k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
    return attention(q, k, v), k, v


def rotated(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def resized(mode):
    return lambda x: functional.interpolate(x, (4, 6), mode=mode)


def exact(function):
    """A function of each row of Python's integers, which never round."""
    return lambda x: torch.tensor([function(row) for row in x.tolist()]).to(x.dtype)[:, None]


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


def truncated_mean(row):
    total = wrapped(sum(row))
    return abs(total) // len(row) * (1 if total > 0 else -1)


def scattered(reduction):
    """The places are distinct, unless there is a reduction."""
    ids = torch.tensor(PICKS % 5 if reduction else ORDER)
    if not reduction:
        return lambda x, rows: x.scatter(2, ids, rows)
    return lambda x, rows: x.scatter_reduce(2, ids, rows, reduction)


def padded(mode):
    return lambda x: functional.pad(x, (2, 3, 1, 0), mode)


def einsum_case(equation, *shapes):
    twin = functools.partial(torch.einsum, equation)
    return case(
        "Einsum", shapes, twin, equation=equation, dtypes=(*FLOATS, "int64"), departs=VIA_FLOATS
    )


def activation(op, twin, **options):
    return case(op, [X], twin, departs=LOSES_TAILS, **options)


def exponential_unit(op, twin, **options):
    """PyTorch's gradient at NaN is NaN in its vector loop, and finite in its scalar one."""
    return activation(op, lambda x: twin(x) * torch.where(x.isnan(), x, 1).detach(), **options)


def quotients(function):
    """The specification leaves a division by 0 open, and ONNX Runtime traps on it."""
    return lambda *x: torch.tensor(
        [
            [wrapped(function(a, b)) for a, b in zip(*rows, strict=True)]
            for rows in zip(*(t.tolist() for t in x), strict=True)
        ]
    ).to(x[0].dtype)


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


ELEMENTWISE = [
    case("Ceil", [X], torch.ceil),
    case("Floor", [X], torch.floor),
    case("Round", [X], torch.round),
    case("Sign", [X], torch.sign),
    case("Tan", [X], torch.tan),
    case("Mean", PAIR, lambda a, b: (a + b) / 2),
    case("Mod", PAIR, torch.fmod, dtypes=FLOATS, fmod=1),
    *(
        case(op, PAIR, quotients(function), dtypes=INTEGERS, departs=always, **options)
        for op, function, options in [
            ("Div", truncated, {}),
            ("Mod", lambda a, b: a % b if b else a, {}),
            ("Mod", lambda a, b: a - b * truncated(a, b), {"fmod": 1}),
        ]
    ),
    exponential_unit("Celu", lambda x: functional.celu(x, 2), alpha=2.0),
    exponential_unit("Elu", lambda x: functional.elu(x, 0.5), alpha=0.5),
    activation("HardSigmoid", lambda x: (0.25 * x + 0.5).clamp(0, 1), alpha=0.25, floor=1e-7),
    activation("HardSwish", lambda x: x * (x / 6 + 0.5).clamp(0, 1), floor=1e-6),
    activation("LeakyRelu", functional.leaky_relu),
    activation("Mish", lambda x: x * functional.softplus(x).tanh()),
    exponential_unit("Selu", functional.selu),
    activation("Softplus", functional.softplus),
    activation("Softsign", functional.softsign, floor=1e-7),
    activation("ThresholdedRelu", lambda x: torch.where(x > 1, x, 0)),
    case("PRelu", PAIR, lambda x, slope: torch.where(x > 0, x, x * slope), departs=is_special),
    case("Abs", [X], torch.abs),
    case("Cos", [X], torch.cos),
    case("Erf", [X], torch.erf, departs=DROPS_NAN),
    case("Exp", [X], torch.exp),
    case("IsNaN", [X]),
    case("Log", [X], torch.log),
    case("Neg", [X], torch.neg),
    case("Not", [X]),
    case("Reciprocal", [X], torch.reciprocal),
    case("Relu", [X], torch.relu),
    case("Sigmoid", [X], torch.sigmoid, departs=LOSES_TAILS),
    case("Sin", [X], torch.sin),
    case("Sqrt", [X], torch.sqrt),
    case("Tanh", [X], torch.tanh),
    case("Gelu", [X], functional.gelu, floor=1e-14, departs=LOSES_TAILS),
    case(
        "Gelu",
        [X],
        lambda x: functional.gelu(x, approximate="tanh"),
        approximate="tanh",
        floor=1e-14,
        departs=LOSES_TAILS,
    ),
    case("Swish", [X], functional.silu, departs=LOSES_TAILS),
    case("Swish", [X], lambda x: x * torch.sigmoid(1.702 * x), alpha=1.702, departs=LOSES_TAILS),
    case("Add", PAIR, torch.add),
    case("Add", BROADCAST, torch.add, sums=True),
    case("Sub", PAIR, torch.sub),
    case("Mul", PAIR, torch.mul),
    case("Div", PAIR, torch.div, dtypes=FLOATS),
    case("Pow", PAIR, torch.pow, dtypes=FLOATS),
    case("Pow", [X, Typed("float32", X)], lambda x, y: (x**y).to(x.dtype), dtypes=FLOATS),
    case("Pow", [X, 2], lambda x: x**2, departs=VIA_FLOATS),
    case("Pow", [X, 3], lambda x: x**3, departs=VIA_FLOATS),
    case("Sum", [X, X, X], lambda a, b, c: a + b + c),
    case("Max", [X, X, X], lambda a, b, c: a.maximum(b).maximum(c)),
    case("Min", PAIR, torch.minimum),
    case("Clip", [X, (), ()], torch.clamp, sums=True, departs=DROPS_NAN),
    *(
        case("Clip", [X, ()], clip_below(t), dtypes=[t], sums=True, departs=DROPS_NAN)
        for t in FLOATS
    ),
    case("Clip", [X, None, ()], dtypes=INTEGERS),
    case("Where", [Typed("bool", X), X, X], torch.where),
    case("IsInf", [X]),
    case("IsInf", [X], detect_negative=0),
    case("IsInf", [X], detect_positive=0),
    *(case(op, BROADCAST) for op in ["And", "Or", "Xor"]),
    *(case(op, PAIR) for op in ["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"]),
    *(case("CastLike", [X, Typed(to, ())], torch.Tensor.type_as, dtypes=FLOATS) for to in FLOATS),
    *(case("Cast", [X], to=to) for to in [1, 9]),
    # A float that is out of an integer's range has no defined result.
    *(case("Cast", [X], dtypes=(*INTEGERS, "bool"), to=to) for to in [2, 6, 7]),
]

REDUCTIONS = [
    case("ArgMax", [X], lambda x: x.argmax(1, True), axis=1, departs=DROPS_NAN),
    case("ArgMin", [X], lambda x: x.argmin(0), keepdims=0, departs=DROPS_NAN),
    case("ArgMax", [X], last_place(torch.argmax), axis=1, select_last_index=1, departs=DROPS_NAN),
    case("ArgMin", [X], last_place(torch.argmin), axis=1, select_last_index=1, departs=DROPS_NAN),
    case("ReduceMax", [X, [1]], lambda x: x.amax(1, True), departs=DROPS_NAN),
    case("ReduceMin", [CUBE, [0, -1]], lambda x: x.amin((0, 2), True), departs=DROPS_NAN),
    case("ReduceMax", [(3, 0), [1]], dtypes=FLOATS),
    case("ReduceMin", [(3, 0), [1]], dtypes=FLOATS),
    case(
        "ReduceSum", [X, [0]], lambda x: x.sum(0, True).to(x.dtype), sums=True, departs=VIA_FLOATS
    ),
    case("ReduceMean", [X, [1]], lambda x: x.mean(1, True), dtypes=FLOATS, sums=True),
    case("ReduceMean", [X, [1]], exact(truncated_mean), dtypes=INTEGERS, departs=VIA_FLOATS),
    case("ReduceL2", [X, [1]], lambda x: x.norm(dim=1, keepdim=True), dtypes=FLOATS, sums=True),
    *(
        case(op, [X, [1]], twin, dtypes=FLOATS, sums=True, **options)
        for op, twin, options in [
            ("ReduceL1", lambda x: x.abs().sum(1, True), {}),
            ("ReduceSumSquare", lambda x: x.square().sum(1, True), {}),
            ("ReduceLogSum", None, {}),
            ("ReduceLogSumExp", lambda x: x.logsumexp(1, True), {"departs": DROPS_NAN}),
        ]
    ),
    case(
        "ReduceProd",
        [(8, 2), [1]],
        lambda x: x.prod(1, True).to(x.dtype),
        sums=True,
        departs=always,
    ),
    case("CumSum", [X, 1], lambda x: x.cumsum(1), sums=True),
    case("CumSum", [X, 0], exclusive=1, reverse=1, sums=True),
    case(
        "TopK",
        [X, [3]],
        lambda x: [y[:, :3] for y in x.sort(descending=True, stable=True)],
        outputs=2,
        departs=DROPS_NAN,
    ),
    case(
        "TopK",
        [X, [8]],
        lambda x: x.sort(dim=0, stable=True),
        outputs=2,
        axis=0,
        largest=0,
        departs=DROPS_NAN,
    ),
]

HEADS = [(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6)]
LAYERS = [
    case("MatMul", [CUBE, (5, 6)], torch.matmul),
    case("Gemm", [X, (7, 3), (3,)], lambda a, b, c: torch.addmm(c, a, b), departs=VIA_FLOATS),
    case(
        "Gemm",
        [X, (3, 7), (8, 1)],
        lambda a, b, c: torch.addmm(c, a, b.T, alpha=0.01, beta=0.3),
        dtypes=FLOATS,
        transB=1,
        alpha=0.01,
        beta=0.3,
    ),
    einsum_case("bij,jk->bki", CUBE, (5, 2)),
    einsum_case("...qd, ...kd", (2, 3, 4, 2), (1, 3, 5, 2)),
    einsum_case("iji->j", (3, 4, 3)),
    einsum_case("ijiji->ji", (2, 3, 2, 3, 2)),
    einsum_case("ab,bc,c->", (2, 3), (3, 4), (4,)),
    case(
        "Hardmax",
        [X],
        lambda x: functional.one_hot(x.argmax(1), 7) + 0 * x.nan_to_num(),
        departs=DROPS_NAN,
    ),
    case("Softmax", [X], lambda x: x.softmax(-1)),
    case("Softmax", [CUBE], lambda x: x.softmax(0), axis=0),
    case("LogSoftmax", [X], lambda x: x.log_softmax(-1)),
    case("LayerNormalization", [X, (7,), (7,)], layer_norm),
    case("LayerNormalization", [X, (7,)], statistics, outputs=3),
    case("LayerNormalization", [CUBE, (3, 1, 5), (4, 5)], layer_norm),
    case("LayerNormalization", [CUBE, (5,)], lambda x, w: layer_norm(x, w, axes=2), axis=1),
    case("RMSNormalization", [X, (7,)], rms_norm),
    case("RMSNormalization", [CUBE, (3, 1, 5)], rms_norm),
    case("RMSNormalization", [X, Typed("float16", (7,))], rms_norm),
    attention_case(HEADS),
    attention_case(HEADS, lambda *x: attention(*x, causal=True), is_causal=1),
    attention_case(HEADS, lambda *x: attention(*x, cap=3), softcap=3.0),
    attention_case([*HEADS, (3, 5)], departs=MISSES_MASKS),
    attention_case([*HEADS, Typed("bool", (2, 1, 3, 2))], departs=MISSES_MASKS),
    attention_case([*HEADS[:2], Typed("float16", HEADS[2])]),
    attention_case([*HEADS, None, *HEADS[1:]], cached_attention, outputs=3),
    case("RotaryEmbedding", [HEADS[0], (2, 3, 4), (2, 3, 4)], rotated),
    *(
        case(
            "Resize",
            [(1, 2, 3, 4), None, None, [1, 2, 4, 6]],
            twin,
            stray_nans="values",
            dtypes=FLOATS,
            mode=mode,
        )
        for mode, twin in [("linear", resized("bilinear")), ("cubic", resized("bicubic"))]
    ),
]
for layer in LAYERS:
    layer.sums = True

MOVES = [
    case("Concat", [X, (8, 2)], lambda *x: torch.cat(x, 1), axis=-1),
    case("Constant", [], dtypes=["float32"], value_floats=[-0.0, np.inf, np.nan, 1e-45]),
    case("ConstantOfShape", [[2, 3]], dtypes=["float32"]),
    case("Dropout", [X], lambda x: x),
    case("Expand", [(4, 1), [2, 1, 3]], lambda x: x.expand(2, 4, 3), sums=True),
    case("Flatten", [CUBE], lambda x: x.flatten(0, 1), axis=-1),
    case("Gather", [X, [[1, -1], [1, 3]]], lambda x: x[:, [[1, -1], [1, 3]]], sums=True, axis=1),
    case(
        "GatherElements",
        [CUBE, PICKS],
        lambda x: x.gather(2, torch.tensor(PICKS % 5)),
        sums=True,
        axis=2,
    ),
    case("GatherND", [CUBE, PICKS], lambda x: x[PICKS[..., 0], PICKS[..., 1]], sums=True),
    case("Identity", [X], lambda x: x),
    *(
        case("Range", [np.array(x, dtype) for x in bounds], dtypes=[dtype])
        for dtype in ["float32", "int32", "int64"]
        for bounds in [(7, -4, -3), (1, 1, 1), (-2, 9.5, 2.5)]
    ),
    case(
        "DepthToSpace",
        [(2, 8, 2, 3)],
        lambda x: functional.pixel_shuffle(x, 2),
        dtypes=FLOATS,
        blocksize=2,
        mode="CRD",
    ),
    case("DepthToSpace", [(2, 8, 2, 3)], dtypes=FLOATS, blocksize=2),
    case("SpaceToDepth", [(2, 3, 4, 2)], dtypes=FLOATS, blocksize=2),
    case("OneHot", [PICKS, 3, np.array([2, 5], "f4")], dtypes=["float32"], axis=1),
    case("Pad", [X, [1, -2, 0, 3], ()]),
    case("Pad", [X, [1, -2, 0, 3]], lambda x: functional.pad(x, (-2, 3, 1, 0))),
    *(
        case("Pad", [CUBE, [1, 2, 0, 3], None, [1, -1]], padded(twin), sums=True, mode=mode)
        for mode, twin in [("edge", "replicate"), ("reflect", "reflect"), ("wrap", "circular")]
    ),
    *(
        case(
            "Resize",
            [(1, 2, 3, 4), None, np.array([1, 1, 2, scale], "f4")],
            twin,
            sums=True,
            dtypes=FLOATS,
            **options,
        )
        for scale, twin, options in [
            (0.7, None, {}),
            (
                2.5,
                lambda x: functional.interpolate(x, (6, 10)),
                {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
            ),
        ]
    ),
    case("ScatterElements", [CUBE, ORDER, ORDER.shape], scattered(""), axis=2),
    *(
        case(
            "ScatterElements",
            [CUBE, PICKS, PICKS.shape],
            scattered(twin),
            dtypes=(*FLOATS, *INTEGERS),
            sums=True,
            departs=always,
            stray_nans="gradients",
            axis=2,
            reduction=name,
        )
        for name, twin in [("add", "sum"), ("mul", "prod"), ("max", "amax"), ("min", "amin")]
    ),
    case(
        "ScatterND",
        [CUBE, [[2, -1], [0, 1]], (2, 5)],
        lambda x, rows: x.index_put([torch.tensor([2, 0]), torch.tensor([-1, 1])], rows),
    ),
    case("Reshape", [CUBE, [0, -1]], lambda x: x.reshape(3, -1)),
    case("Shape", [CUBE], start=-2),
    case("Size", [CUBE]),
    case("Slice", [X, [1, -99], [HIGHEST, -1], [0, 1], [3, 1]], lambda x: x[1::3, :-1]),
    case("Slice", [X, [-2, -9], [LOWEST] * 2, [0, 1], [-2, -1]], lambda x: x[[6, 4, 2, 0], :1]),
    case("Split", [X, [2, 0, 5]], lambda x: x.split([2, 0, 5], 1), outputs=3, axis=1),
    case("Squeeze", [(4, 1, 3), [1]], torch.squeeze),
    case("Tile", [(4, 3), [2, 3]], lambda x: x.repeat(2, 3), sums=True),
    case("Transpose", [CUBE], lambda x: x.permute(1, 2, 0), perm=[1, 2, 0]),
    case("Trilu", [X, 1], lambda x: x.triu(1)),
    case("Trilu", [X, -2], lambda x: x.tril(-2), upper=0),
    case("Unsqueeze", [X, [-1, 0]], lambda x: x[None, ..., None]),
]

CASES = [*ELEMENTWISE, *REDUCTIONS, *LAYERS, *MOVES]
