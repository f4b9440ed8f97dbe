"""Small models whose answers are known, on one device and on a mesh."""

import json

import ml_dtypes
import numpy as np
import onnx
import torch
from exports import export_module
from onnx import helper
from onnx_support import ModelTest, Refused, model_of, operators, plait, plan, reference, run
from safetensors.numpy import load_file, save_file

node = helper.make_node
MESHES = [[], ["--auto-shard", "--mesh", "dp=2"], ["--no-fuse"]]
NAN, INF = np.nan, np.inf
LOWEST, HIGHEST = np.iinfo("i8").min, np.iinfo("i8").max
BF16 = ml_dtypes.bfloat16


def array(values, dtype="f4"):
    return np.array(values, dtype)


class ValuesTest(ModelTest):
    def model(self, nodes, inputs, stored=None, named=False):
        """Its output is y. With `named`, no input has a size that is known before a run."""
        model = model_of(nodes, inputs, ["y"], stored or {}, 23)
        for declared in model.graph.input if named else []:
            for dim in declared.type.tensor_type.shape.dim:
                dim.ClearField("dim_value")
        onnx.save(model, self.folder / "model.onnx")
        return self.folder / "model.onnx"

    def check(self, path, inputs, want, *options, output="y"):
        for mesh in MESHES:
            got = run(path, inputs, *options, *mesh)[output]
            self.assertEqual(got.shape, np.shape(want))
            if got.dtype.kind in "iub":
                self.assertEqual(got.tolist(), want)
            else:
                np.testing.assert_allclose(
                    got.astype("f8"), array(want, got.dtype).astype("f8"), 1e-6
                )

    def check_operator(self, op, fed, want, constants=(), **attributes):
        """With sizes that are numbers, and then with named ones."""
        inputs = {f"x{i}": x for i, x in enumerate(fed)}
        stored = {f"c{i}": array(x, "i8") for i, x in enumerate(constants)}
        nodes = [node(op, [*inputs, *stored], ["y"], **attributes)]
        for named in [False, True]:
            self.check(self.model(nodes, inputs, stored, named), inputs, want)

    def imported(self, model, *nodes):
        """The model as a graph file, with these nodes after a loss that is the sum of y."""
        path = self.folder / "graph.json"
        plait("import", model, "-o", path, "--overwrite")
        graph = json.loads(path.read_text())
        graph["nodes"] += [{"op": "sum", "in": ["y"], "out": ["loss"]}, *nodes]
        graph["outputs"] += [name for added in nodes for name in added["out"]]
        path.write_text(json.dumps(graph))
        return path

    def check_gradient(self, model, inputs, want, wrt="x"):
        path = self.imported(model, {"op": "grad", "of": ["loss"], "wrt": [wrt], "out": ["d"]})
        self.check(path, inputs, want, output="d")

    def exported(self, module, x, dims=("rows", "columns")):
        """From each of PyTorch's exporters in turn."""
        for dynamo in [True, False]:
            export_module(module, x, self.folder / "exported.onnx", dynamo, dims)
            yield self.folder / "exported.onnx"


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class HalfTypes(ValuesTest):
    def test_a_norm_neither_overflows_nor_underflows(self):
        self.check_operator("ReduceL2", [array([300, 400], "f2")], [500])
        self.check_operator("ReduceL2", [array([3e-5, 4e-5], "f2")], [5e-5])

    def test_attention_scores_do_not_overflow(self):
        q = np.full((1, 1, 1, 64), 40, "f2")
        inputs = {"q": q, "k": np.concatenate([q, q / 2], 2), "v": array([[[[1], [5]]]], "f2")}
        self.check(self.model([node("Attention", [*inputs], ["y"])], inputs), inputs, [[[[1]]]])

    def test_attention_does_not_round_its_weights_before_they_meet_the_values(self):
        # The weights are 0.5 ± 2⁻¹³, which would both round to 0.5 or next to it.
        for dtype in ["f2", BF16]:
            given = {"q": [[1]], "k": [[2**-11], [0]], "v": [[4096], [-4096]]}
            inputs = {name: array([[x]], dtype) for name, x in given.items()}
            model = self.model([node("Attention", [*inputs], ["y"])], inputs)
            self.check(model, inputs, [[[[1]]]])

    def test_a_product_is_not_rounded_before_its_scale_or_its_bias(self):
        x = array([[256, 256]], "f2")
        self.check_operator("Gemm", [x, x], [[1024]], transB=1, alpha=2**-7)
        self.check_operator("Gemm", [x, x / 2, array([-65504], "f2")], [[32]], transB=1)
        self.check_operator("Sum", [array([x], BF16) for x in [256, 1, -256]], [1])

    def test_products_single_nodes_and_moves_stay_in_their_type(self):
        inputs = {"x": np.ones((4, 4), "f2")}
        nodes = [
            node("MatMul", ["x", "x"], ["a"]),
            node("Softmax", ["a"], ["b"], axis=0),
            node("LayerNormalization", ["b", "w"], ["c"]),
            node("Max", ["c", "b", "a"], ["y"]),
        ]
        self.assertNotIn("cast", operators(self.model(nodes, inputs, {"w": np.ones(4, "f2")})))
        path = self.imported(self.model([node("Gemm", ["x", "x", "x"], ["y"])], inputs))
        products = [n for n in json.loads(path.read_text())["nodes"] if n["op"] == "matmul"]
        self.assertEqual([(n["in"], n["dtype"]) for n in products], [(["x", "x"], "f32")])


class EdgeValues(ValuesTest):
    def test_the_gradient_of_a_norm_is_0_at_0(self):
        x = array([[3, 4], [0, 0]])
        for model in self.exported(Function(lambda x: x.norm(dim=1)), x):
            self.check_gradient(model, {"x": x}, [[0.6, 0.8], [0, 0]])

    def test_a_norm_has_the_range_of_onnx_runtimes_and_pytorchs(self):
        inputs = {"x": array([[3e18, 4e18], [3e-19, 4e-19], [3e20, 4e20], [3e-30, 4e-30]])}
        axes = {"axes": array([1], "i8")}
        model = self.model([node("ReduceL2", ["x", "axes"], ["y"])], inputs, axes)
        self.check(model, inputs, reference(model)(inputs)["y"])
        self.check(model, inputs, torch.from_numpy(inputs["x"]).norm(dim=1, keepdim=True).numpy())

    def test_a_large_integer_exponent_keeps_its_parity(self):
        x = array([-1, -1, -1, -2, -0.0, 1, 0, -2, NAN])
        n = array([2**24 + 1, 2**24 + 2, 2**31 - 1, 2**24 + 1, -(2**24) - 1, 5, 0, -3, 0], "i8")
        want = [-1, 1, -1, -INF, -INF, 1, 1, -0.125, 1]
        inputs = {"x": x, "n": n}
        model = self.model([node("Pow", [*inputs], ["y"])], inputs)
        self.assertEqual(reference(model)(inputs)["y"].tolist(), want)
        for exponents in [n, n.astype("i4")]:
            self.check_operator("Pow", [x, exponents], want)
        self.check_operator("Pow", [array([-1], "f2")], [-1], [HIGHEST])
        inputs = {"x": array([-1, -2, 0, 3]), "n": array([2**24 + 1, 3, 1, 2], "i8")}
        model = self.model([node("Pow", [*inputs], ["y"])], inputs)
        self.check_gradient(model, inputs, [2**24, 12, 1, 6])

    def test_the_gradient_of_clip_is_1_at_its_bounds(self):
        inputs = {"x": array([0, 0.5, 1, 2])}
        bounds = {"low": array(0), "high": array(1)}
        model = self.model([node("Clip", ["x", *bounds], ["y"])], inputs, bounds)
        self.check_gradient(model, inputs, [1, 1, 1, 0])

    def test_the_gradient_of_a_tiny_divisor_of_0_is_0(self):
        inputs = {"a": array([0, 3]), "x": array([1e-44, 2])}
        self.check_gradient(
            self.model([node("Div", ["a", "x"], ["y"])], inputs), inputs, [0, -0.75]
        )

    def test_nan_is_both_the_largest_and_the_smallest(self):
        for op in ["ArgMax", "ArgMin"]:
            self.check_operator(op, [array([1, NAN, 9, 3])], [1])
            self.check_operator(op, [array([NAN, 1, NAN, 3])], [2], select_last_index=1)

    def test_integers_wrap_when_they_are_cast(self):
        self.check_operator("Cast", [array([300, -1], "i8")], [44, 255], to=2)
        self.check_operator("Cast", [array([2**31, 2**32 + 5], "i8")], [-(2**31), 5], to=6)
        model = self.model([node("Cast", ["c"], ["y"], to=2)], {}, {"c": array([300, -1], "i2")})
        self.check(model, {}, [44, 255])

    def test_a_slice_going_down_starts_no_lower_than_the_first_element(self):
        x = [np.arange(10, 15)]
        for start, stop, want in [
            (-7, LOWEST, [10]),
            (LOWEST, -6, [10]),
            (-7, 0, []),
            (-4, -9, [11, 10]),
            (HIGHEST, 2, [14, 13]),
        ]:
            self.check_operator("Slice", x, want, [[start], [stop], [0], [-1]])

    def test_the_absolute_value_of_0_is_positive(self):
        inputs = {"x": array([0, -0.0])}
        nodes = [node("Abs", ["x"], ["a"]), node("Reciprocal", ["a"], ["y"])]
        self.check(self.model(nodes, inputs), inputs, [INF, INF])

    def test_a_range_of_floats_may_have_a_named_length(self):
        for arange, want in [
            (lambda n: torch.arange(n, dtype=torch.float32), [0, 1, 2]),
            (lambda n: torch.arange(n, 0, -1, dtype=torch.float32), [3, 2, 1]),
            (lambda n: torch.arange(0.5, n, dtype=torch.float32), [0.5, 1.5, 2.5]),
        ]:
            module = Function(lambda x, arange=arange: x + arange(x.shape[1]))
            for model in self.exported(module, np.zeros((2, 5), "f4")):
                self.check(model, {"x": np.zeros((1, 3), "f4")}, [want])

    def test_a_norms_scale_may_differ_from_row_to_row(self):
        x, scale = (
            np.tile(array([-1, 1, -1, 1]), (2, 3, 1)),
            np.arange(8, dtype="f4").reshape(2, 1, 4),
        )
        for op in ["LayerNormalization", "RMSNormalization"]:
            self.check_operator(op, [x, scale], x * scale, epsilon=0.0)

    def test_means_norms_and_scaled_products_of_integers_are_truncated(self):
        rows = array([[1, 2], [-1, -2], [2**61, 2**61 + 3]], "i8")
        self.check_operator("ReduceMean", [rows], [1, -1, 2**61 + 1], [[1]], keepdims=0)
        rows = array([[3, 4], [0, 0], [-1, 2], [2**31 - 1, 65535]], "i4")
        self.check_operator("ReduceL2", [rows], [5, 0, 2, 2**31 - 1], [[1]], keepdims=0)
        self.check_operator("Gemm", [array([[3]], "i4")] * 2, [[4]], alpha=0.5)

    def test_a_running_sum_may_be_long(self):
        for length in [0, 1, 32, 33, 100_000]:
            x = np.random.default_rng(0).integers(-(2**40), 2**40, (2, length))
            self.check_operator("CumSum", [x], x.cumsum(1).tolist(), [1])
        ones = np.full((2, 100_000), 0.1, "f4")
        self.check_operator("CumSum", [ones], ones.cumsum(1, "f8"), [1])
        after = (x[:, ::-1].cumsum(1)[:, ::-1] - x).tolist()
        self.check_operator("CumSum", [x], after, [1], exclusive=1, reverse=1)

    def test_the_largest_of_nothing_is_the_lowest_value(self):
        self.check_operator("ReduceMax", [np.zeros((2, 0), "f4")], [[-INF]] * 2, [[1]])
        self.check_operator("ReduceMin", [np.zeros((2, 0), "i8")], [[HIGHEST]] * 2, [[1]])

    def test_a_named_size_of_0_broadcasts_with_1_to_0(self):
        nodes = [
            node("Add", ["a", "b"], ["c"]),
            node("Mul", ["c", "a"], ["d"]),
            node("Shape", ["d"], ["y"]),
        ]
        for a, b, want in [(0, 1, 0), (1, 0, 0), (1, 3, 3), (3, 3, 3), (1, 1, 1)]:
            inputs = {"a": np.zeros(a, "f4"), "b": np.zeros(b, "f4")}
            self.check(self.model(nodes, inputs, named=True), inputs, [want])

    def test_a_softmax_of_nothing_but_minus_infinity_is_nan(self):
        inputs = {"x": array([[-INF, -INF], [0, -INF]])}
        self.check_operator("Softmax", inputs.values(), [[NAN, NAN], [1, 0]])
        biased = [node("Add", ["x", "x"], ["sum"]), node("Softmax", ["sum"], ["y"])]
        self.check(self.model(biased, inputs), inputs, [[NAN, NAN], [1, 0]])

    def test_sizes_that_do_not_cover_the_input_are_refused(self):
        inputs = {"x": np.zeros(5, "f4")}
        for op, stored, words in [
            (node("Split", ["x", "n"], ["y", "z"]), [2, 2], "parts have 4 elements"),
            (node("Resize", ["x", "", "", "n"], ["y"], mode="linear"), [], "a size for each axis"),
        ]:
            with self.assertRaisesRegex(Refused, words):
                run(self.model([op], inputs, {"n": array(stored, "i8")}), inputs)


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(2, 1)
        self.logit_scale = torch.nn.Parameter(torch.tensor(2.5))

    def forward(self, x):
        return 0.5 * (self.head(x) * self.logit_scale).softmax(0)


class Weights(ValuesTest):
    def params(self, model):
        self.imported(model)
        return load_file(self.folder / "graph.safetensors")

    def test_weights_of_one_element_keep_their_names_and_literals_have_none(self):
        module = Scorer()
        for model in self.exported(module, np.ones((3, 2), "f4"), ["rows"]):
            params = self.params(model)
            self.assertEqual(set(params), set(module.state_dict()))
            self.assertEqual(params["logit_scale"].tolist(), 2.5)

    def test_a_scalar_is_a_weight_whatever_its_value_and_its_type(self):
        inputs = {"x": array([1, 2])}
        nodes = [node("Cast", ["w"], ["c"], to=1), node("Pow", ["x", "c"], ["y"])]
        for w in [array(2), array(3, "f2"), array(1, "f8"), array(2, "u1"), array([2, 2], "i8")]:
            model = self.model(nodes, inputs, {"w": w})
            self.assertEqual(list(self.params(model)), ["w"])
            save_file({"w": np.full_like(w, 4)}, self.folder / "w.safetensors")
            self.check(
                self.imported(model), inputs, [1, 16], "--weights", self.folder / "w.safetensors"
            )
        model = self.model([node("Mul", ["x", "w"], ["y"])], inputs, {"w": array(1)})
        self.check_gradient(model, inputs, 3, wrt="w")

    def test_the_numbers_of_fused_forms_are_constants_whatever_their_names(self):
        numbers = {"two": 2, "eps": 1e-6, "root": 2**0.5, "one": 1, "half": 0.5, "gain": 1}
        steps = [
            ("Pow", "x", "two"),
            ("ReduceMean", "t0", "axes"),
            ("Add", "t1", "eps"),
            ("Sqrt", "t2"),
            ("Div", "x", "t3"),
            ("Div", "t4", "root"),
            ("Erf", "t5"),
            ("Add", "t6", "one"),
            ("Mul", "t4", "t7"),
            ("Mul", "t8", "half"),
        ]
        nodes = [node(op, inputs, [f"t{i}"]) for i, (op, *inputs) in enumerate(steps)]
        nodes.append(node("Mul", ["t9", "gain"], ["y"]))
        stored = {name: array(x) for name, x in numbers.items()} | {"axes": array([-1], "i8")}
        model = self.model(nodes, {"x": np.ones((2, 3), "f4")}, stored)
        self.assertEqual(list(self.params(model)), ["gain"])
        self.assertLessEqual({"rms_norm", "gelu"}, set(operators(model)))

    def test_a_scalar_in_only_a_fragment_of_a_fused_form_is_a_weight(self):
        gated = [("Tanh", "x", "t"), ("Add", "t", "x", "u"), ("Mul", "u", "w", "y")]
        pooled = [("Pow", "x", "w", "t"), ("ReduceMean", "t", "y")]
        for steps, w in [(gated, 0.5), (pooled, 2)]:
            nodes = [node(op, inputs, [output]) for op, *inputs, output in steps]
            model = self.model(nodes, {"x": array([1, 2])}, {"w": array(w)})
            self.assertEqual(list(self.params(model)), ["w"])

    def test_weights_cannot_change_a_constant(self):
        inputs, stored = {"x": array([1, 2])}, {"w": array([3, 4]), "index": array([0], "i8")}
        nodes = [node("Mul", ["x", "w"], ["t"]), node("Gather", ["t", "index"], ["y"])]
        model, weights = self.model(nodes, inputs, stored), self.folder / "w.safetensors"
        for path in [model, self.imported(model)]:
            save_file(stored | {"w": array([5, 6])}, weights)
            self.check(path, inputs, [5], "--weights", weights)
            save_file(stored | {"index": array([1], "i8")}, weights)
            with self.assertRaisesRegex(Refused, '"index" is a constant of the model'):
                run(path, inputs, "--weights", weights)

    def test_the_cube_in_a_half_types_gelu_still_fuses(self):
        def gelu(x):
            return 0.5 * x * (1 + torch.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))

        for model in self.exported(Function(gelu), np.ones((2, 3), "f2")):
            self.assertEqual(operators(model, "--dim", "rows=2,columns=3"), {"gelu": 1})

    def test_a_checkpoint_may_lack_a_small_weight_unless_that_is_trained(self):
        inputs, stored = {"x": array([1, 2])}, {"w": array([0, 0]), "b": array([5])}
        nodes = [node("Mul", ["x", "w"], ["t"]), node("Add", ["t", "b"], ["y"])]
        model = self.model(nodes, inputs, stored)
        checkpoint = self.folder / "checkpoint.safetensors"
        saved = {"w": array([3, 4]), "optimiser.w.steps": array(1, "i8")}
        save_file(saved, checkpoint, {"plait.checkpoint": "1"})
        sgd = {"op": "sgd", "in": ["loss", "w"], "out": ["norm"], "lr": 0.1}
        for path in [model, self.imported(model, sgd)]:
            self.check(path, inputs, [8, 13], "--resume", checkpoint)
        path = self.imported(model, sgd | {"in": ["loss", "w", "b"]})
        with self.assertRaisesRegex(Refused, r"b \(param\)"):
            run(path, inputs, "--resume", checkpoint)

    def test_an_input_with_a_default_takes_what_it_is_fed(self):
        x, gain = {"x": array([1, 2])}, {"gain": array([10, 100])}
        model = self.model([node("Mul", ["x", "gain"], ["y"])], x | gain, {"gain": array([1, 1])})
        np.save(self.folder / "gain.npy", gain["gain"])
        for path in [model, self.imported(model)]:
            self.check(path, x, [1, 2])
            self.check(path, x | gain, [10, 200])
            self.check(path, x, [10, 200], "-i", f"gain={self.folder}/gain.npy")
        self.assertEqual(plan(model)["positions"][0]["param_bytes"], 8)

    def test_a_default_that_decides_a_shape_cannot_be_fed(self):
        x, shape = {"x": array([1, 2])}, {"shape": array([2, 1], "i8")}
        model = self.model([node("Reshape", ["x", "shape"], ["y"])], x | shape, shape)
        self.check(model, x, [[1], [2]])
        with self.assertRaisesRegex(Refused, "shape cannot be fed: its default decides a shape"):
            run(model, x | {"shape": array([1, 2], "i8")})
