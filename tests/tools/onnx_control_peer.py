"""Control flow and arithmetic that follow from shapes, and the message that refuses a model."""

import json
import re

import numpy as np
import onnx
import torch
from exports import write
from onnx_support import ModelTest, Refused, error_of, operators, plait, reference, run

SHAPES = [(1, 3), (4, 2), (5, 6)]


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


class TextTest(ModelTest):
    def parse(self, nodes, inputs="", outputs="y"):
        """A model from x [n, m]. Its nodes may read those sizes, and a few numbers."""
        text = f"""<ir_version: 10, opset_import: ["": 21]>
            test (float[n, m] x{inputs}) => ({outputs})
            <int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64[1] first = {{0}}> {{
                sizes = Shape(x)
                n = Gather(sizes, zero)
                m = Gather(sizes, one)
                {nodes}
            }}"""
        onnx.save(onnx.parser.parse_model(text), self.folder / "model.onnx")
        return self.folder / "model.onnx"

    def check(self, model, shapes=SHAPES):
        """One import serves every size, also as a graph file and on a mesh."""
        file = model.with_suffix(".json")
        plait("import", model, "-o", file, "--overwrite")
        expect = reference(model)
        for shape in shapes:
            inputs = {"x": normal(*shape)}
            for got in [run(model, inputs), run(file, inputs, "--auto-shard", "--mesh", "dp=2")]:
                for name, want in expect(inputs).items():
                    np.testing.assert_allclose(got[name], want, 1e-5, 1e-6, strict=True)

    def obstacles(self, model):
        with self.assertRaises(Refused) as refusal:
            plait("plan", model)
        return re.split(r"\[\d+\] ", str(refusal.exception))


class Branches(TextTest):
    def test_a_named_dim_chooses_a_branch_whose_shapes_fit_only_then(self):
        self.check(
            self.parse("""
            rest = Mod(n, two)
            even = Equal(rest, zero)
            z, rows = If(even) <
                then_branch = g () => (float[] a, int64 k) <int64[2] pairs = {2, -1}> {
                    a = Reshape(x, pairs)
                    k = Identity(two)
                },
                else_branch = g () => (float[] a, int64 k) { a = Neg(x) k = Add(n, one) }>
            counted = Range(zero, rows, one)
            total = ReduceSum<keepdims=0>(counted)
            offset = Cast<to=1>(total)
            y = Add(z, offset)""")
        )

    def test_a_branch_that_constants_rule_out_may_hold_anything(self):
        model = self.parse("""
            rank = Size(sizes)
            flat = Less(rank, two)
            y = If(flat) <then_branch = g () => (float[] a) { a = Det(x) },
                          else_branch = g () => (float[] a) { a = Neg(x) }>""")
        self.assertEqual(operators(model, "--dim", "n=2,m=2"), {"neg": 1})

    def test_rows_are_not_run_apart_if_their_number_chooses_the_branch(self):
        model = self.parse("""
            many = Greater(n, two)
            y = If(many) <then_branch = g () => (float[] a) { a = Abs(x) },
                          else_branch = g () => (float[] a) { a = Neg(x) }>""")
        with self.assertRaisesRegex(Refused, "--batch"):
            run(model, {"x": normal(4, 2)}, "--batch", 2)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(3, 3)

    def forward(self, x):
        state, seen = torch.zeros_like(x[0]), x[:0]
        for i in range(x.size(0)):
            state = torch.tanh(self.cell(state) + x[i])
            if i % 2 == 0:
                state = state * 2
            seen = torch.cat([seen, state.unsqueeze(0)])
        step = 0
        while step < x.size(0):
            seen = seen + x[step]
            step += 2
        return seen


class Loops(TextTest):
    SUMS = """
        start = ReduceSum<keepdims=0>(x, first)
        y, turns, rows = Loop({count}, {condition}, start, zero) <
            body = g (int64 i, bool going, float[] sum, int64 k)
                    => (bool go, float[] next, int64 j, float[] row) {{
                picked = Gather(x, i)
                next = Add(sum, picked)
                j = Add(k, {step})
                go = {go}
                row = Sin(next)
            }}>"""

    def sums(self, count='""', condition='""', step="one", go="Identity(going)", before=""):
        nodes = self.SUMS.format(count=count, condition=condition, step=step, go=go)
        return self.parse(before + nodes, outputs="y, turns, rows")

    def test_counts_and_conditions_that_follow_from_shapes(self):
        some = "some = Less(zero, n)"
        for name, options in {
            "a constant count": {"count": "one"},
            "a named count": {"count": "n"},
            "an uneven counter": {"count": "n", "step": "i"},
            "a condition": {"condition": "some", "step": "two", "go": "Less(j, n)", "before": some},
            "both": {"count": "n", "go": "LessOrEqual(j, m)"},
        }.items():
            with self.subTest(name):
                self.check(self.sums(**options))

    def test_a_loop_of_no_turns_gives_its_first_values_and_no_rows(self):
        got = run(self.sums(count="n"), {"x": normal(0, 3)})
        self.assertEqual((got["y"].tolist(), got["turns"], got["rows"].shape), ([0] * 3, 0, (0, 3)))

    def test_rows_are_joined_once(self):
        self.assertEqual(operators(self.sums(count="n"), "--dim", "n=50,m=2")["concat"], 1)

    def test_an_endless_loop_is_refused(self):
        self.assertRegex(
            self.obstacles(self.sums(go="Less(zero, n)"))[0], "its condition must compare"
        )

    def test_a_scripted_module_and_its_gradient_match_pytorch(self):
        torch.manual_seed(0)
        module, path = Recurrent(), self.folder / "scripted.onnx"
        write(torch.jit.script(module), {"x": normal(4, 3)}, {"x": {0: "n"}}, path, dynamo=False)
        file = path.with_suffix(".json")
        plait("import", path, "-o", file)
        graph = json.loads(file.read_text())
        graph["nodes"] += [
            {"op": "sum", "in": ["y"], "out": ["loss"]},
            {"op": "grad", "of": ["loss"], "wrt": ["x"], "out": ["dx"]},
        ]
        file.write_text(json.dumps(graph | {"outputs": ["y", "dx"]}))
        for length in [1, 2, 7]:
            x = torch.tensor(normal(length, 3), requires_grad=True)
            y = module(x)
            y.sum().backward()
            want = {"y": y.numpy(force=True), "dx": x.grad.numpy()}
            self.assertLess(error_of(run(file, {"x": normal(length, 3)}), want), 1e-5)

    def test_sequences_of_constant_length(self):
        model = self.parse("""
            empty = SequenceEmpty()
            filled = Loop(two, "", empty) <
                body = g (int64 i, bool going, seq(float[]) items) => (bool go, seq(float[]) more) {
                    go = Identity(going)
                    scale = Cast<to=1>(i)
                    item = Mul(x, scale)
                    more = SequenceInsert(items, item, zero)
                }>
            stacked = ConcatFromSequence<axis=-1, new_axis=1>(filled)
            parts = SplitToSequence<axis=2, keepdims=0>(stacked)
            count = SequenceLength(parts)
            back = Neg(count)
            part = SequenceAt(parts, back)
            both = SequenceConstruct(part, x)
            y = ConcatFromSequence<axis=0>(both)""")
        self.check(model)


class Arithmetic(TextTest):
    def test_floats_that_decide_a_shape(self):
        for code in [1, 11]:
            with self.subTest(code):
                model = self.parse(f"""
                    real = Cast<to={code}>(sizes)
                    three = Constant<value_floats=[3.0, 0.5]>()
                    divisors = CastLike(three, real)
                    parts = Div(real, divisors)
                    whole = Ceil(parts)
                    shape = Cast<to=7>(whole)
                    total = ReduceSum<keepdims=0>(x)
                    y = Expand(total, shape)""")
                self.check(model)

    def test_constants_keep_all_the_digits_of_f64(self):
        model = self.parse("""
            big = Constant<value=double {1e10}>()
            start = Cast<to=11>(zero)
            end = Constant<value=double {2.5}>()
            step = Cast<to=11>(one)
            steps = Range(start, end, step)
            angles = Add(steps, big)
            column = Unsqueeze(angles, first)
            sines = Sin(column)
            y = Cast<to=1>(sines)""")
        self.check(model, SHAPES[:1])

    def test_a_scale_in_f64_may_follow_from_a_named_dim(self):
        model = self.parse("""
            real = Cast<to=11>(m)
            root = Sqrt(real)
            inverse = Reciprocal(root)
            scale = Cast<to=1>(inverse)
            y = Mul(x, scale)""")
        self.check(model)

    def test_a_size_may_be_clipped_as_a_float(self):
        model = self.parse("""
            real = Cast<to=1>(sizes)
            least = Cast<to=1>(two)
            clipped = Clip(real, least)
            shape = Cast<to=7>(clipped)
            total = ReduceSum<keepdims=0>(x)
            y = Expand(total, shape)""")
        self.check(model)

    def test_a_symmetric_resize_breaks_ties_as_onnx_runtime_does(self):
        model = self.parse("""
            scales = Constant<value=float[2] {1, 1.25}>()
            y = Resize<coordinate_transformation_mode="half_pixel_symmetric">(x, "", scales)""")
        self.check(model, [(1, length) for length in range(1, 12)])

    def test_what_f32_could_round_the_other_way_is_refused(self):
        model = self.parse("real = Cast<to=11>(m) root = Sqrt(real) y = Cast<to=7>(root)")
        self.assertRegex(self.obstacles(model)[0], r"y \(Cast\): it would round f64")

    def test_pads_and_scales_may_follow_from_named_dims(self):
        for mode in ["constant", "edge", "wrap"]:
            model = self.parse(f"""
                four = Add(two, two)
                negated = Neg(sizes)
                after = Mod(negated, four)
                before = Mod(sizes, two)
                pads = Concat<axis=0>(before, after)
                padded = Pad<mode="{mode}">(x, pads)
                scales = Constant<value_floats=[0.7, 1.5]>()
                y = Resize(padded, "", scales)""")
            self.check(model, [(4, 5), (9, 6)])


class OneMessage(TextTest):
    def test_every_obstacle_is_listed_once_and_nothing_that_follows_from_one(self):
        model = self.parse(
            """
            a = Det(x)
            b = Resize<coordinate_transformation_mode="tf_crop_and_resize">(a, "", "", sizes)
            c = Relu<leak=1>(b)
            d = Relu<leak=1>(c)
            wide = Cast<to=11>(d)
            doubled = Add(wide, wide)
            shape = Shape(d)
            fine = Reshape(d, shape)
            positive = Greater(a, a)
            e = If(positive) <then_branch = g () => (float[] p) { p = LSTM(x, x, x) },
                              else_branch = g () => (float[] p) { p = Gelu<approximate="fast">(x) }>
            f = Loop(n, "", x) <body = g (int64 i, bool going, float[] v) => (bool go, float[] w) {
                w = Neg(v)
                top = ReduceMax<keepdims=0>(w)
                go = IsNaN(top)
            }>
            wrong = Add(x, sizes)
            later = Neg(wrong)
            y = Reshape(x, fed)""",
            ", string[1] words, int64[2] fed",
            "y, e, f, later",
        )
        first, *lines = self.obstacles(model)
        self.assertIn("10 things stand in its way", first)
        expected = [
            "these operators are not supported: Det, LSTM",
            "words (input): its type (string) is not supported",
            'b (Resize): coordinate_transformation_mode "tf_crop_and_resize" is not supported',
            "c (Relu) and 1 more: attribute leak is not supported",
            "wide (Cast): it computes in f64",
            "e (If): its condition depends on values",
            '(Gelu): approximate "fast" is not supported',
            "f (Loop): its condition depends on values",
            "wrong (Add): x is f32 but",
            "y (Reshape): its shape depends on values",
        ]
        for line, words in zip(lines, expected, strict=True):
            self.assertRegex(line, re.escape(words))

    def test_a_rank_cannot_depend_on_a_named_dim(self):
        model = self.parse("""
            single = Equal(n, one)
            y = If(single) <then_branch = g () => (float[] a) { a = Squeeze(x, first) },
                            else_branch = g () => (float[] a) { a = Identity(x) }>""")
        [line] = self.obstacles(model)
        self.assertRegex(line, r"y \(If\): .*a rank cannot depend on a named dim")
