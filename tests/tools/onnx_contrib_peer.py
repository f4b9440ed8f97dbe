"""ONNX Runtime's own operators for transformers, against ONNX Runtime."""

import itertools

import numpy as np
import onnx
from onnx import helper
from onnx_support import ModelTest, Refused, error_of, operators, plan, reference, run

RANDOM = np.random.default_rng(0)
ROUNDING = 1e-5
OUTPUTS = ["y", "y.keys", "y.values"]


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f4")


def int32(values):
    return np.array(values, "i4")


def contrib(op, inputs, outputs=("y",), **attributes):
    return helper.make_node(op, inputs, outputs, domain="com.microsoft", **attributes)


def rotary_tables(pairs):
    angles = normal(20, pairs)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


class Contrib(ModelTest):
    def check_node(self, op, inputs, outputs=("y",), stored=(), **attributes):
        """An input that is None is left out, and those named in `stored` are initializers."""
        names = ["" if x is None else name for name, x in inputs.items()]
        fed = {name: inputs[name] for name in names if name and name not in stored}
        constants = {name: inputs[name] for name in stored}
        with self.subTest(op, **attributes, **{name: x.shape for name, x in fed.items()}):
            model = self.write([contrib(op, names, outputs, **attributes)], fed, constants)
            self.check_against_peer(model, fed, ROUNDING)

    def test_norms(self):
        for skip, bias in [(normal(2, 3, 8), None), (normal(3, 8), normal(8))]:
            inputs = {"x": 1e-3 * normal(2, 3, 8), "skip": 1e-3 * skip, "gamma": normal(8)}
            outputs = ["y", "", "", "y.sum"]
            self.check_node("SkipSimplifiedLayerNormalization", inputs | {"bias": bias}, outputs)
            for beta in [None, normal(8)]:
                more = {"beta": beta, "bias": bias}
                self.check_node("SkipLayerNormalization", inputs | more, outputs, epsilon=1e-6)
        inputs = {"x": 1e-2 * normal(2, 3, 8), "gamma": normal(3, 8)}
        norm = helper.make_node("SimplifiedLayerNormalization", list(inputs), ["y"], axis=1)
        self.check_against_peer(self.write([norm], inputs), inputs, ROUNDING)

    def test_rotary_embedding(self):
        for x, positions, interleaved in itertools.product(
            [normal(2, 5, 48), normal(2, 3, 5, 16)],
            [np.array([4]), RANDOM.integers(0, 20, (2, 5))],
            [0, 1],
        ):
            for pairs, options in [(8, {}), (3, {"rotary_embedding_dim": 6, "num_heads": 3})]:
                inputs = {"x": x, "positions": positions} | rotary_tables(pairs)
                self.check_node("RotaryEmbedding", inputs, interleaved=interleaved, **options)

    def test_multi_head_attention(self):
        def check(keys=6, outputs=("y",), given=None, **options):
            inputs = {"q": normal(2, 4, 24), "k": normal(2, keys, 24), "v": normal(2, keys, 24)}
            inputs |= dict.fromkeys(["bias", "mask", "scores", "past_k", "past_v"])
            inputs |= given or {}
            self.check_node("MultiHeadAttention", inputs, outputs, num_heads=3, **options)

        check(scale=0.1)
        check(given={"v": normal(2, 6, 12), "bias": normal(60)})
        check(given={"k": normal(2, 3, 6, 8), "v": normal(2, 3, 6, 8), "bias": normal(72)})
        check(given={"scores": normal(1, 3, 4, 6)})
        for mask in [[6, 2], RANDOM.random((2, 6)) < 0.7, RANDOM.random((2, 4, 6)) < 0.7]:
            check(given={"mask": int32(mask), "scores": normal(2, 1, 4, 6)}, mask_filter_value=-2.0)
        past = {"past_k": normal(2, 3, 5, 8), "past_v": normal(2, 3, 5, 8)}
        for causal in [0, 1]:
            check(4, OUTPUTS, past, unidirectional=causal)
            check(4, OUTPUTS, past | {"mask": int32([9, 7])}, unidirectional=causal)

    def test_gelus(self):
        x, bias = 3 * normal(2, 3, 8), normal(8)
        self.check_node("Gelu", {"x": x})
        self.check_node("BiasGelu", {"x": x, "bias": bias})
        for given in [None, bias]:
            self.check_node("FastGelu", {"x": x, "bias": given})
        for options in [{}, {"alpha": 1.0}]:
            self.check_node("QuickGelu", {"x": x}, **options)

    def test_embed_layer_normalization(self):
        ids = int32(RANDOM.integers(0, 6, (2, 5)))
        plain = {"ids": ids, "segments": None, "words": normal(6, 8), "places": normal(7, 8)}
        plain |= {"kinds": None, "gamma": normal(8), "beta": normal(8)}
        mask = int32(np.arange(5) < [[5], [2]])
        full = {"segments": ids % 2, "kinds": normal(2, 8), "mask": mask, "positions": ids[:1]}
        for inputs in [plain, plain | full]:
            self.check_node("EmbedLayerNormalization", inputs, ["y", "y.lengths", "y.sum"])

    def test_attention(self):
        def check(width=72, outputs=("y",), given=None, **options):
            inputs = {"x": normal(2, 4, 10), "w": normal(10, width) / 3, "bias": normal(width)}
            inputs |= dict.fromkeys(["mask", "past", "scores"]) | (given or {})
            for stored in [[], ["w", "bias"]]:
                self.check_node("Attention", inputs, outputs, stored, num_heads=3, **options)

        check(scale=0.1, unidirectional=1)
        check(60, qkv_hidden_sizes=[24, 24, 12])
        for mask in [
            [4, 2],
            [4, 3, 1, 0],
            RANDOM.random((2, 4)) < 0.7,
            RANDOM.random((2, 4, 4)) < 0.7,
        ]:
            check(given={"mask": int32(mask), "scores": normal(2, 3, 4, 4)}, mask_filter_value=-2.0)
        past = {"past": normal(2, 2, 3, 5, 8), "mask": int32(np.arange(9) > [[0], [2]])}
        check(outputs=["y", "y.present"], given=past, unidirectional=1)

    def grouped(self, fresh, past, lengths, packed=False, pairs=0):
        """The inputs for sequences of these lengths, of which `fresh` tokens are new."""
        batch = len(lengths)
        inputs = {"q": normal(batch, fresh, 128 if packed else 64)}
        inputs |= {name: None if packed else normal(batch, fresh, 32) for name in "kv"}
        inputs |= {name: normal(batch, 2, past, 16) for name in ["past_k", "past_v"]}
        inputs |= {"last": int32(lengths) - 1, "total": int32(max(lengths))}
        return inputs | (rotary_tables(pairs) if pairs else {})

    def test_group_query_attention(self):
        # These are a prompt, a later chunk, a step of ragged sequences, and one in a larger buffer.
        steps = [(5, 0, [5, 5]), (3, 4, [7]), (1, 6, [7, 3]), (1, 9, [4, 6])]
        forms = [
            ({}, {"scale": 0.3}),
            ({"packed": True, "pairs": 8}, {"do_rotary": 1}),
            ({"pairs": 8}, {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3}),
            ({}, {"softcap": 1.5}),
        ]
        for step, (form, options) in itertools.product(steps, forms):
            inputs, heads = self.grouped(*step, **form), {"num_heads": 4, "kv_num_heads": 2}
            self.check_node("GroupQueryAttention", inputs, OUTPUTS, ["total"], **heads, **options)

    def grouped_model(self, inputs, *more, outputs=OUTPUTS, **options):
        """It takes from `inputs` what the model is not fed."""
        names = [*("" if x is None else name for name, x in inputs.items()), *more]
        for name in [name for name, x in inputs.items() if x is None]:
            del inputs[name]
        attention = contrib(
            "GroupQueryAttention", names, outputs, num_heads=4, kv_num_heads=2, **options
        )
        stored = {"total": inputs.pop("total")}
        return self.write([attention], inputs, stored)

    def test_padding_after_a_prompt_changes_no_real_token(self):
        inputs = self.grouped(5, 0, [5, 2])
        model = self.grouped_model(inputs)
        real = np.arange(5)[:, None] < np.array([5, 2])[:, None, None]
        got, want = (
            np.where(real, y["y"], 0) for y in [run(model, inputs), reference(model)(inputs)]
        )
        self.assertLess(error_of({"y": got}, {"y": want}), ROUNDING)

    def test_half_precision_is_as_near_to_f32_as_its_rounding_allows(self):
        inputs = self.grouped(3, 4, [7], packed=True, pairs=8)
        halves = {
            k: x.astype("f2") if x.dtype == "f4" else x for k, x in inputs.items() if x is not None
        }
        wide = {k: halves[k].astype(x.dtype) if k in halves else x for k, x in inputs.items()}
        want = reference(self.grouped_model(wide, do_rotary=1))(wide)
        halves = inputs | halves
        got = run(self.grouped_model(halves, do_rotary=1), halves)
        self.assertEqual({x.dtype.name for x in got.values()}, {"float16"})
        self.assertLess(error_of(got, want), 2**-9)

    def test_the_named_size_of_a_cached_head_needs_no_value(self):
        path = self.grouped_model(self.grouped(1, 3, [4]))
        model = onnx.load(path)
        for past in model.graph.input[3:5]:
            past.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
        onnx.save(model, path)
        self.assertEqual(operators(path)["attention"], 1)

    def test_a_length_that_the_past_cannot_have_fails_the_run(self):
        inputs = self.grouped(1, 3, [9])
        with self.assertRaisesRegex(Refused, "y.*id 8 is out of range"):
            run(self.grouped_model(inputs), inputs)

    def test_what_is_not_supported_is_refused_by_name(self):
        for more, options, why in [
            (["", "", "last"], {}, "position_ids is not supported"),
            (["", "", "", "", "q"], {}, "head_sink is not supported"),
            ([], {"smooth_softmax": 1}, "smooth_softmax 1 is not supported"),
            ([], {"k_quant_type": "PER_TENSOR"}, "attribute k_quant_type is not supported"),
            ([], {"outputs": [*OUTPUTS, "y.scores"]}, "output output_qk is not supported"),
            ([], {"do_rotary": 1}, "lacks input [78]"),
        ]:
            with self.subTest(why), self.assertRaisesRegex(Refused, why):
                plan(self.grouped_model(self.grouped(1, 3, [4]), *more, **options))
        inputs = {"x": normal(2, 4, 8), "long": normal(2, 5, 8), "gamma": normal(8)}
        inputs |= {"packed": normal(2, 4, 1, 3, 8), "mask": np.ones(8, "i4")}
        for op, names, options, why in [
            ("MultiHeadAttention", ["packed"], {}, "packed queries"),
            ("MultiHeadAttention", ["x", "x", "x", "", "mask"], {}, "key_padding_mask has shape"),
            ("MultiHeadAttention", ["x", "long", "long"], {"unidirectional": 1}, "unidirectional"),
            (
                "RotaryEmbedding",
                ["x", "mask", "x", "x"],
                {"scale": 2.0},
                "scale 2 is not supported",
            ),
        ]:
            with self.subTest(why), self.assertRaisesRegex(Refused, why):
                plan(self.write([contrib(op, names, num_heads=1, **options)], inputs))
        norm = contrib("SkipLayerNormalization", ["x", "x", "gamma"], ["y", "y.mean"])
        with self.assertRaisesRegex(Refused, "output mean is not supported"):
            plan(self.write([norm], inputs))
