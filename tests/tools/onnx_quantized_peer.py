"""Quantised models, written by ONNX Runtime's quantiser or node by node, against ONNX Runtime."""

import itertools
import json
import logging

import ml_dtypes
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnx_support import ModelTest, Refused, error_of, operators, plait, plan, reference, run
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from safetensors.numpy import load_file, save_file

logging.disable(logging.WARNING)
node = helper.make_node
RANDOM = np.random.default_rng(0)
ROUNDING = 1e-5
NARROW = ["uint8", "int8", "uint16", "int16", "uint4", "int4"]


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f4")


def scales(*shape):
    return np.asarray(RANDOM.uniform(0.01, 0.1, shape), "f4")


def integers(dtype, *shape):
    ends = ml_dtypes.iinfo(dtype)
    return np.asarray(RANDOM.integers(ends.min, ends.max + 1, shape)).astype(dtype)


def contrib(op, inputs, **attributes):
    return node(op, inputs, ["y"], domain="com.microsoft", **attributes)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.batches = iter([inputs])

    def get_next(self):
        return next(self.batches, None)


class Nodes(ModelTest):
    def test_quantize_and_dequantize_by_tensor_axis_and_block(self):
        forms = [((), {}), ((1,), {}), ((37,), {}), ((3,), {"axis": -1})]
        forms += [((5, 3, 3), {"block_size": 16}), ((3, 37, 3), {"axis": 0, "block_size": 2})]
        nodes, stored, inputs = [], {}, {"x": 4 * normal(5, 37, 3)}
        for i, (dtype, (shape, options)) in enumerate(itertools.product(NARROW, forms)):
            stored |= {f"s{i}": scales(*shape), f"z{i}": integers(dtype, *shape)}
            stored[f"w{i}"] = integers(dtype, 5, 37, 3)
            nodes += [
                node("QuantizeLinear", ["x", f"s{i}", f"z{i}"], [f"q{i}"], **options),
                node("DequantizeLinear", [f"q{i}", f"s{i}", f"z{i}"], [f"y{i}"], **options),
                node("DequantizeLinear", [f"w{i}", f"s{i}", f"z{i}"], [f"y{i}.w"], **options),
            ]
        self.check_against_peer(self.write(nodes, inputs, stored), inputs, 0)

    def test_ties_round_to_even_and_large_values_saturate(self):
        inputs = {"x": np.array([-np.inf, -1e30, -3, -1, 1, 3, 5, 509, 1e30, np.inf], "f4")}
        nodes = [
            node("QuantizeLinear", ["x", "s"], ["y0"]),
            node("QuantizeLinear", ["x", "s"], ["q"], output_dtype=TensorProto.INT8),
            node("DequantizeLinear", ["q", "s"], ["y1"]),
        ]
        got = run(self.write(nodes, inputs, {"s": np.array(2, "f4")}), inputs)
        self.assertEqual(got["y0"].tolist(), [0, 0, 0, 0, 0, 2, 2, 254, 255, 255])
        self.assertEqual(got["y1"].tolist(), [-256, -256, -4, 0, 0, 4, 4, 254, 254, 254])

    def test_dynamic_quantisation_has_zero_in_its_range(self):
        nodes = [node("DynamicQuantizeLinear", ["x"], ["y", "y.scale", "y.zero_point"])]
        for x in [
            normal(9, 70),
            2 + scales(9, 70),
            -scales(9, 70),
            0 * scales(9, 70),
            normal(9, 9001),
        ]:
            model = self.write(nodes, {"x": x})
            self.check_against_peer(model, {"x": x}, 0)
        self.check_against_peer(model, {"x": x}, 0, "--auto-shard", "--mesh", "dp=2")

    def test_integer_products_are_exact_past_the_digits_of_f32(self):
        inputs = {"a": integers("u1", 2, 3, 2001) | 192, "by_row": integers("u1", 2, 3, 1) & 7}
        stored = {"b": integers("i1", 2001, 5) | 96, "by_column": np.arange(-128, -123, dtype="i1")}
        nodes = [node("MatMulInteger", ["a", "b", "by_row", "by_column"], ["y"])]
        a, b = inputs["a"].astype("i4"), stored["b"].astype("i4")
        want = (a - inputs["by_row"]) @ (b - stored["by_column"])
        self.assertGreater(want.max(), 2**24)
        np.testing.assert_array_equal(run(self.write(nodes, inputs, stored), inputs)["y"], want)

    def test_dequantised_matrices_stay_packed_where_their_scales_allow(self):
        inputs = {"x": normal(3, 70), "ids": np.array([[0, -1], [40, 7]])}
        forms = [((), {}, True), ((41,), {"axis": 0}, True), ((70,), {"axis": 1}, False)]
        forms += [((41, -(-70 // b)), {"block_size": b}, b != 24) for b in [16, 24, 32, 128]]
        for dtype, (shape, options, packed) in itertools.product(["u1", "i1", "int4"], forms):
            stored = {"q": integers(dtype, 41, 70), "s": scales(*shape)}
            stored["z"] = integers(dtype, *shape)
            nodes = [
                node("DequantizeLinear", ["q", "s", "z"], ["w"], **options),
                node("Gemm", ["x", "w"], ["y0"], transB=1),
                node("Transpose", ["w"], ["t"]),
                node("MatMul", ["x", "t"], ["y1"]),
                node("Gather", ["w", "ids"], ["y2"]),
            ]
            with self.subTest(dtype=dtype, **options):
                model = self.write(nodes, inputs, stored)
                self.check_against_peer(model, inputs, ROUNDING)
                self.assertEqual("matmul" not in operators(model), packed)

    def test_matmul_nbits_with_each_kind_of_zero_point(self):
        inputs, nodes, stored = {"x": normal(2, 3, 80)}, [], {"bias": normal(19)}
        want = {}
        kinds = ["default", "packed", "floats"]
        for i, (bits, block, kind) in enumerate(itertools.product([2, 4, 8], [16, 32, 128], kinds)):
            blocks = -(-80 // block)
            values = RANDOM.integers(0, 2**bits, (19, blocks, block))
            zeros = RANDOM.integers(0, 2**bits, (19, blocks))
            stored |= {f"b{i}": packed_fields(values, bits), f"s{i}": scales(19, blocks)}
            if kind == "default":
                zeros[:] = 2 ** (bits - 1)
            else:
                floats = zeros.astype("f4")
                stored[f"z{i}"] = packed_fields(zeros, bits) if kind == "packed" else floats
            names = ["x", f"b{i}", f"s{i}", "" if kind == "default" else f"z{i}", "", "bias"]
            nodes.append(contrib("MatMulNBits", names, K=80, N=19, bits=bits, block_size=block))
            nodes[-1].output[0] = f"y{i}"
            w = ((values - zeros[..., None]) * stored[f"s{i}"][..., None]).reshape(19, -1)[:, :80]
            want[f"y{i}"] = inputs["x"] @ w.T + stored["bias"]
        self.assertLess(error_of(run(self.write(nodes, inputs, stored), inputs), want), ROUNDING)

    def test_gather_block_quantized_in_each_type(self):
        inputs = {"ids": np.array([[3, -1, 0], [20, 20, 7]])}
        # ONNX Runtime 1.24 misreads the packed zero points of an odd number of blocks.
        types = [("u1", 8, 64, 2), ("u1", 4, 32, 1), ("uint4", 4, 64, 2), ("int4", 4, 64, 2)]
        for (dtype, bits, width, zeros), count in itertools.product(types, [3, 4]):
            stored = {"w": integers(dtype, 21, width), "s": scales(21, 2)}
            stored["z"] = integers(dtype, 21, zeros)
            names = ["w", "ids", "s", "z"][:count]
            gather = contrib("GatherBlockQuantized", names, bits=bits, block_size=32)
            with self.subTest(dtype=dtype, bits=bits, inputs=count):
                self.check_against_peer(self.write([gather], inputs, stored), inputs, 0)

    def test_what_is_not_supported_is_refused_by_name(self):
        stored = {"b": integers("u1", 16, 1, 16), "s": scales(16, 1), "half": 0.5 + 0 * scales(16)}
        stored |= {"i": np.zeros(32, "i4"), "one": scales(), "z": integers("i1")}
        stored["table"] = integers("u1", 16, 16)
        sizes = {"K": 32, "N": 16, "block_size": 32}

        def product(*names, **options):
            return contrib("MatMulNBits", ["x", "b", "s", *names], **sizes | options)

        for bad, why in [
            (product("", "i"), "g_idx is not supported"),
            (product("half"), "zero points that are not whole"),
            (product(bits=3), "bits 3 is not supported"),
            (product(block_size=24), "must be a power of 2"),
            (product(N=8), "need 8 rows of 16"),
            (product(K=30), r"A has shape \[2, 32\] but needs \[2, 30\]"),
            (product(weight_prepacked=1), "weight_prepacked 1 is not supported"),
            (contrib("MatMulNBits", ["x", "b", "x"], **sizes), "must be initializers"),
            (contrib("GatherBlockQuantized", ["table", "i", "s"], gather_axis=1), "only rows"),
            (contrib("GatherBlockQuantized", ["table", "x", "s"]), "ids are f32"),
            (node("QuantizeLinear", ["x", "one", "z"], ["y"]), "computes in i8"),
            (node("QuantizeLinear", ["x", "one"], ["y"], output_dtype=21), "4-bit integers"),
            (node("QuantizeLinear", ["x", "one"], ["y"], output_dtype=17), "8-bit float"),
            (node("QuantizeLinear", ["x", "half"], ["y"]), r"scale has shape \[16\]"),
        ]:
            with self.subTest(why), self.assertRaisesRegex(Refused, why):
                plan(self.write([bad], {"x": normal(2, 32)}, stored))


def packed_fields(values, bits):
    """Packs the last axis into bytes, with the first value in the lowest bits."""
    each = 8 // bits
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % each)])
    fields = padded.reshape(*values.shape[:-1], -1, each)
    return (fields << bits * np.arange(each)).sum(-1).astype("u1")


class Quantiser(ModelTest):
    """Each product reads an input, so no rounding can fall differently on the two sides."""

    def setUp(self):
        super().setUp()
        self.inputs = {"x": 1 + normal(6, 96), "ids": np.array([[5, 0, 49]])}
        self.stored = {"w": normal(96, 50), "b": normal(50), "v": normal(40, 96), "c": normal(40)}
        self.stored["table"] = normal(50, 64)
        nodes = [
            node("MatMul", ["x", "w"], ["t"], "first"),
            node("Add", ["t", "b"], ["y0"]),
            node("Gemm", ["x", "v", "c"], ["y1"], "second", transB=1),
            node("Gather", ["table", "ids"], ["y2"], "lookup"),
        ]
        self.source = self.write(nodes, self.inputs, self.stored, name="f32.onnx")
        onnx.save(onnx.shape_inference.infer_shapes(onnx.load(self.source)), self.source)
        self.model = self.folder / "quantised.onnx"

    def check_packed(self, products, tolerance=ROUNDING):
        for options in [[], ["--no-fuse"], ["--auto-shard", "--mesh", "dp=2,tp=2"]]:
            self.check_against_peer(self.model, self.inputs, tolerance, *options)
        self.assertEqual(operators(self.model)["quantized_matmul"], products)
        imported = self.folder / "imported.json"
        plait("import", self.model, "-o", imported)
        self.assertEqual(error_of(run(imported, self.inputs), run(self.model, self.inputs)), 0)

    def test_dynamic(self):
        for weights, by_channel in itertools.product([QuantType.QInt8, QuantType.QUInt8], [0, 1]):
            with self.subTest(weights=weights, by_channel=by_channel):
                # Without VNNI, ONNX Runtime's sums of full-range int8 weights saturate.
                options = {"per_channel": by_channel, "weight_type": weights, "reduce_range": True}
                quantization.quantize_dynamic(self.source, self.model, **options)
                self.check_packed(2)

    def test_dynamic_sums_of_full_range_weights_do_not_saturate(self):
        quantization.quantize_dynamic(self.source, self.model, per_channel=True)
        evaluator = ReferenceEvaluator(str(self.model))
        want = dict(zip(evaluator.output_names, evaluator.run(None, self.inputs), strict=True))
        self.assertLess(error_of(run(self.model, self.inputs), want), ROUNDING)

    def test_static(self):
        for activations, weights, by_channel in [
            (QuantType.QInt8, QuantType.QInt8, True),
            (QuantType.QUInt8, QuantType.QInt8, False),
            (QuantType.QUInt8, QuantType.QUInt8, True),
            (QuantType.QUInt8, QuantType.QInt4, True),
            (QuantType.QUInt16, QuantType.QInt8, True),
        ]:
            with self.subTest(activations=activations, weights=weights):
                quantization.quantize_static(
                    self.source,
                    self.model,
                    Calibration(self.inputs),
                    per_channel=by_channel,
                    activation_type=activations,
                    weight_type=weights,
                    op_types_to_quantize=["MatMul", "Gemm", "Gather"],
                    extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
                )
                self.check_packed(2)

    def test_blocks(self):
        formats = quantization.QuantFormat
        for form, symmetric in itertools.product([formats.QOperator, formats.QDQ], [True, False]):
            kinds = ("MatMul", "Gather") if form == formats.QOperator else ("MatMul",)
            options = {"is_symmetric": symmetric, "quant_format": form, "block_size": 32}
            with self.subTest(**options):
                quantiser = MatMulNBitsQuantizer(
                    onnx.load(self.source), op_types_to_quantize=kinds, **options
                )
                quantiser.process()
                onnx.save(quantiser.model.model, self.model)
                self.check_packed(1)

    def test_an_import_guards_its_packed_weights_and_passes_gradients(self):
        quantization.quantize_dynamic(self.source, self.model, weight_type=QuantType.QUInt8)
        path = self.folder / "imported.json"
        plait("import", self.model, "-o", path)

        weights = self.folder / "other.safetensors"
        own = load_file(path.with_suffix(".safetensors"))
        save_file(own | {"w_quantized": integers("u1", 96, 50)}, weights)
        for model in [self.model, path]:
            with self.assertRaisesRegex(Refused, '"w_quantized" is a constant of the model'):
                run(model, self.inputs, "--weights", weights)

        graph = json.loads(path.read_text())
        graph["nodes"] += [
            {"op": "sum", "in": ["y0"], "out": ["loss"]},
            {"op": "grad", "of": ["loss"], "wrt": ["x"], "out": ["dx"]},
        ]
        path.write_text(json.dumps(graph | {"outputs": ["dx"]}))
        want = np.tile(self.stored["w"].sum(1), (6, 1))
        self.assertLess(error_of(run(path, self.inputs), {"dx": want}), 0.02)


class Published(ModelTest):
    def test_int8_minilm_is_nearer_to_onnx_runtime_than_quantisation_moves_it(self):
        files = ["onnx/model_quantized.onnx", "onnx/model.onnx"]
        model, exact = (hf_hub_download("Xenova/all-MiniLM-L6-v2", file) for file in files)
        ids = RANDOM.integers(1000, 30000, (3, 17))
        inputs = {"input_ids": ids, "attention_mask": 1 + 0 * ids, "token_type_ids": 0 * ids}
        [want], [unrounded] = (reference(path)(inputs).values() for path in [model, exact])
        # One activation that rounds the other way changes the later layers' roundings too.
        for mesh in [[], ["--auto-shard", "--mesh", "dp=2,tp=2"]]:
            [got] = run(model, inputs, *mesh).values()
            self.assertLess(np.linalg.norm(got - want), np.linalg.norm(unrounded - want))
        counts = operators(model, "--dim", "batch_size=2,sequence_length=9")
        fused = [counts[op] for op in ["quantized_matmul", "layer_norm", "gelu", "attention"]]
        self.assertEqual(fused, [36, 13, 6, 6])
