"""Every operator, in every dtype, on extreme values: against ONNX Runtime, and PyTorch's gradients.

The right result for a half type is that for f32, rounded once. So the references are wider.
"""

import functools
import json
import re
import zlib

import ml_dtypes
import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_cases import CASES, DTYPES, FLOATS, Typed
from onnx_conv_cases import CONV_CASES
from onnx_support import ModelTest, Refused, listed, model_of, plait, reference, run
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

OPSET = 24
KINDS = ["ordinary", "large", "tiny", "special", "anything"]


def is_float(x):
    return x.dtype.name in FLOATS


def wide(x):
    return x.astype("f4") if is_float(x) else x


def draw(random, kind, dtype, shape, sums):
    """Values of one kind. Those that are summed stay where f32 can hold their products."""
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.6)
    if dtype not in FLOATS:
        ends = np.iinfo(dtype)
        small = np.asarray(random.integers(-9, 10, shape)).astype(dtype)
        edges = np.array([ends.min, ends.min + 1, 0, 1, ends.max - 1, ends.max], dtype)
        anything = random.integers(ends.min, ends.max, shape, dtype)
        choices = {"large": anything, "special": random.choice(edges, shape)}
        return np.asarray(choices.get(kind, small))
    ends = ml_dtypes.finfo(dtype)
    largest, least = float(ends.max), float(ends.smallest_subnormal)
    scale = {"large": min(largest / 4, 1e9), "tiny": max(least * 512, 1e-12)}.get(kind, 2)
    values = random.normal(size=shape) * scale
    edges = [0, -0.0, 1, -1, np.nan, np.inf, -np.inf]
    if kind == "anything" and sums:
        values = np.round(values / 2)  # Zeros and ties.
    elif kind == "anything":
        values = np.sign(values) * np.exp(random.uniform(np.log(least), np.log(largest), shape))
        edges += [largest, -largest, least, float(ends.tiny)]
    if kind == "special" or (kind == "anything" and not sums):
        share = 0.06 if sums else 0.5
        values = np.where(random.random(shape) < share, random.choice(edges, shape), values)
    return np.asarray(np.clip(values, -largest, largest) if kind == "large" else values, dtype)


def is_allowed(case, dtype):
    schema = onnx.defs.get_schema(case.op, OPSET)
    fed = [i for i, x in enumerate(case.inputs) if isinstance(x, tuple)]
    name = "float" if dtype == "float32" else dtype
    types = {t.type_param_str: t.allowed_type_strs for t in schema.type_constraints}
    return dtype in case.dtypes and (
        not fed or f"tensor({name})" in types[schema.inputs[fed[0]].type_str]
    )


class Instance:
    """A case in one dtype, with names that set it apart from the others in a model."""

    def __init__(self, serial, case, dtype):
        self.case, self.name = case, f"{case.op}#{serial}.{dtype}"
        names = ["" if x is None else f"{self.name}.x{i}" for i, x in enumerate(case.inputs)]
        named = list(zip(names, case.inputs, strict=True))
        self.outputs = [f"{self.name}.y{i}" for i in range(case.outputs)]
        self.node = helper.make_node(case.op, names, self.outputs, **case.attributes)
        self.constants = {name: x for name, x in named if isinstance(x, np.ndarray)}
        self.fed = {
            name: x if isinstance(x, Typed) else Typed(dtype, x)
            for name, x in named
            if isinstance(x, tuple | Typed)
        }

    def random(self, purpose):
        """Its values stay the same when other cases are added."""
        text = f"{self.case.op} {list(self.fed.values())} {self.case.attributes} {purpose}"
        return np.random.default_rng(zlib.crc32(text.encode()))

    def draw(self, kind):
        random = self.random(kind)
        return {
            n: draw(random, kind, x.dtype, x.shape, self.case.sums) for n, x in self.fed.items()
        }

    def model(self, inputs):
        return model_of([self.node], inputs, self.outputs, self.constants, OPSET)

    @functools.cached_property
    def output_dtypes(self):
        model = onnx.shape_inference.infer_shapes(self.model(self.draw("ordinary")))
        # ONNX infers nothing for GroupNormalization.
        ports = (
            model.graph.input[:1] if self.case.op == "GroupNormalization" else model.graph.output
        )
        codes = [y.type.tensor_type.elem_type for y in ports]
        dtypes = [helper.tensor_dtype_to_np_dtype(code) for code in codes]
        if (
            self.case.op == "RMSNormalization"
        ):  # ONNX infers the input's type, but says the scale's.
            dtypes = [np.dtype(list(self.fed.values())[1].dtype)]
        return dict(zip(self.outputs, dtypes, strict=True))

    @functools.cached_property
    def peer(self):
        model = self.model({n: wide(x) for n, x in self.draw("ordinary").items()})
        try:
            return reference(model.SerializeToString())
        except NoKernel:
            evaluate = ReferenceEvaluator(model).run
            return lambda inputs: dict(zip(self.outputs, evaluate(None, inputs), strict=True))

    def twin(self, inputs, narrow):
        """The inputs and outputs in PyTorch, with floats in their own types or else in f64."""
        given = {name: torch.tensor(wide(inputs[name])) for name in self.fed}
        for name, x in given.items():
            if x.is_floating_point():
                dtype = getattr(torch, self.fed[name].dtype) if narrow else torch.float64
                given[name] = x.to(dtype).requires_grad_()
        results = self.case.twin(*given.values())
        results = [results] if torch.is_tensor(results) else results
        return given, dict(zip(self.outputs, results, strict=True))

    def values(self, inputs):
        own = {name: wide(inputs[name]) for name in self.fed}
        if not any(map(self.case.departs, own.values())):
            return self.peer(own)
        return {name: y.numpy(force=True) for name, y in self.twin(own, narrow=False)[1].items()}

    def gradients(self, inputs, narrow):
        given, results = self.twin(inputs, narrow)
        wrt = {name: x for name, x in given.items() if x.requires_grad}
        seeds = [torch.tensor(wide(inputs[f"{n}.seed"])).to(y.dtype) for n, y in results.items()]
        found = torch.autograd.grad(
            [*results.values()], [*wrt.values()], seeds, materialize_grads=True
        )
        return {f"{name}.grad": x.double().numpy() for name, x in zip(wrt, found, strict=True)}

    @property
    def differentiable(self):
        floats = any(x.dtype in FLOATS for x in self.fed.values())
        return (
            self.case.twin and floats and all(d.name in FLOATS for d in self.output_dtypes.values())
        )


def is_close(got, want, roundings, slack):
    """Whether each element is right but for so many roundings to its type, and for f32's errors."""
    ends = ml_dtypes.finfo(got.dtype)
    rounded = want.astype(got.dtype).astype("f8")
    got, want = got.astype("f8"), want.astype("f8")
    spacing = np.maximum(2 ** np.floor(np.log2(np.abs(want))), float(ends.tiny)) * float(ends.eps)
    near = np.abs(got - want) <= roundings * spacing / 2 + 1e-5 * np.abs(want) + slack
    return (near & np.isfinite(want)) | (got == rounded) | (np.isnan(got) & np.isnan(want))


def largest(x):
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


INSTANCES = [
    Instance(serial, case, dtype)
    for serial, case in enumerate(CASES + CONV_CASES)
    for dtype in DTYPES
    if is_allowed(case, dtype)
]


class Operators(ModelTest):
    def setUp(self):
        super().setUp()
        self.enterContext(np.errstate(all="ignore"))

    def check_values(self, instance, got, inputs, what):
        for name, want in instance.values(inputs).items():
            with self.subTest(f"{name}, {what}"):
                mine = got[name]
                self.assertEqual(
                    (mine.dtype, mine.shape), (instance.output_dtypes[name], want.shape)
                )
                right = mine == want
                if is_float(mine):
                    slack = 1e-5 * largest(want) if instance.case.sums else instance.case.floor
                    right = is_close(mine, want, 1, slack)
                    right |= np.isnan(want) & (instance.case.stray_nans == "values")
                self.assertTrue(right.all(), f"{mine[~right]} for {want[~right]}")

    def check_gradients(self, instance, got, inputs, what):
        # A gradient of a half type is computed from rounded results, in PyTorch too.
        narrow = instance.gradients(inputs, narrow=True)
        for name, want in instance.gradients(inputs, narrow=False).items():
            with self.subTest(f"{name}, {what}"):
                mine = got[name]
                share = max(1e-5, 2 * float(ml_dtypes.finfo(mine.dtype).eps))
                slack = share * largest(want) if instance.case.sums else instance.case.floor
                right = is_close(mine, want, 4, slack) | is_close(mine, narrow[name], 4, slack)
                # Whether infinite terms add up to NaN depends on how they are grouped.
                right |= np.isnan(want) & np.isinf(mine) & instance.case.sums
                right |= np.isnan(want) & (instance.case.stray_nans == "gradients")
                self.assertTrue(right.all(), f"{mine[~right]} for {want[~right]}")

    def save_all(self, instances, inputs, folded=False):
        """One model of them all. With `folded`, it holds the inputs in Constant nodes."""
        constants = {name: x for i in instances for name, x in i.constants.items()}
        nodes = [
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(x))
            for name, x in (constants | (inputs if folded else {})).items()
        ]
        nodes += [i.node for i in instances]
        outputs = [name for i in instances for name in i.outputs]
        path = self.folder / "all.onnx"
        onnx.save(model_of(nodes, {} if folded else inputs, outputs, {}, OPSET), path)
        return path

    def with_gradients(self, model, shapes):
        """A graph file of the model, in which each differentiable output has a seed."""
        path = model.with_suffix(".json")
        plait("import", model, "-o", path)
        graph = json.loads(path.read_text())
        var_of = {y["name"]: y["var"] for y in graph["outputs"] if isinstance(y, dict)}
        short = dict(zip(FLOATS, ["f32", "f16", "bf16"], strict=True))
        for instance in (i for i in INSTANCES if i.differentiable):
            graph["inputs"] += [
                {"name": f"{name}.seed", "dtype": short[dtype.name], "shape": shapes[name]}
                for name, dtype in instance.output_dtypes.items()
            ]
            wrt = [name for name, x in instance.fed.items() if x.dtype in FLOATS]
            out = [f"{name}.grad" for name in wrt]
            of = [var_of.get(name, name) for name in instance.outputs]
            seeds = [f"{name}.seed" for name in instance.outputs]
            graph["nodes"].append({"op": "grad", "of": of, "wrt": wrt, "seed": seeds, "out": out})
            graph["outputs"] += out
        path.write_text(json.dumps(graph))
        for declared in graph["inputs"]:
            if rank := len(declared["shape"]):
                declared["placement"] = {"rows": {"shard": 0}, "columns": {"shard": rank - 1}}
        graph["mesh"] = [{"name": "rows", "size": 2}, {"name": "columns", "size": 2}]
        path.with_name("mesh.json").write_text(json.dumps(graph))
        return {"one device": path, "a mesh": path.with_name("mesh.json")}

    def test_values_and_gradients_match(self):
        drawn = {k: {n: x for i in INSTANCES for n, x in i.draw(k).items()} for k in KINDS}
        model = self.save_all(INSTANCES, drawn["ordinary"])
        results = run(model, drawn["ordinary"])
        graphs = self.with_gradients(model, {name: y.shape for name, y in results.items()})
        seeds = {
            f"{name}.seed": np.asarray(i.random(k).normal(size=y.shape), y.dtype)
            for i in INSTANCES
            for k, name in enumerate(i.outputs)
            if is_float(y := results[name])
        }
        for kind, inputs in drawn.items():
            for where, graph in graphs.items():
                got = run(graph, inputs | seeds)
                for instance in INSTANCES:
                    self.check_values(instance, got, inputs, f"{kind} on {where}")
                    if instance.differentiable:
                        self.check_gradients(instance, got, inputs | seeds, f"{kind} on {where}")

    def test_constants_are_folded_to_the_same_values(self):
        for kind in ["ordinary", "large", "special"]:
            inputs = {name: x for i in INSTANCES for name, x in i.draw(kind).items()}
            got = run(self.save_all(INSTANCES, inputs, folded=True), {})
            for instance in INSTANCES:
                self.check_values(instance, got, inputs, kind)

    def test_every_operator_that_has_a_rule_has_a_case_and_is_in_the_manual(self):
        every = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
        with self.assertRaises(Refused) as refusal:
            plait("plan", self.save([helper.make_node(op, [], [op]) for op in every], {}))
        unsupported = re.search(r"not supported: ([\w, ]*)", str(refusal.exception))[1].split(", ")
        supported = every - set(unsupported)
        # onnx_quantized_peer.py has the cases of these.
        quantised = {"DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "QuantizeLinear"}
        # onnx_control_peer.py has those of these.
        control = {"If", "Loop"} | {op for op in supported if "Sequence" in op}
        self.assertEqual(supported - quantised - control, {i.case.op for i in INSTANCES})
        self.assertEqual(supported, listed("In full") | listed("In part"))
