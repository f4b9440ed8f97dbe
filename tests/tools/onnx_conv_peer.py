"""Convolution and pooling with random attributes, against ONNX Runtime and PyTorch's gradients."""

import json

import numpy as np
import torch
from onnx import helper, numpy_helper
from onnx_support import ModelTest, Refused, plait, plan, reference, run
from torch.nn import functional

SPLITS = [[], ["--mesh", "sp=3", "--shard", "x*=sp:2"], ["--mesh", "tp=2", "--shard", "x*=tp:1"]]


def window(random, rank):
    """Draws the attributes that all windows have, and an image that the window fits."""
    kernel, strides, dilations = (random.integers(1, most, rank) for most in [5, 4, 3])
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    if random.random() < 0.3:
        # ONNX Runtime has no dilation under SAME, and crops if a stride is longer than the kernel.
        attributes |= {"dilations": np.ones(rank, int), "strides": np.minimum(strides, kernel)}
        attributes["auto_pad"] = str(random.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    else:
        attributes["pads"] = random.integers(0, np.tile(kernel, 2) // 2 + 1)
    sizes = (kernel - 1) * attributes["dilations"] + random.integers(2, 7, rank)
    return {name: np.asarray(x).tolist() for name, x in attributes.items()}, sizes.tolist()


def random_nodes(op, count):
    """Independent nodes, and their inputs."""
    random = np.random.default_rng(0)
    nodes, shapes = [], {}
    for i in range(count):
        attributes, sizes = window(random, 1 + i % 3)
        groups, ins, outs = [(1, 3, 5), (3, 2, 1), (18, 1, 1), (2, 1, 3), (1, 20, 17)][i % 5]
        own, results = {f"x{i}": [2, groups * ins, *sizes]}, [f"y{i}"]
        if op.startswith("Conv"):
            filters = [groups * outs, ins] if op == "Conv" else [groups * ins, outs]
            own |= {f"w{i}": filters + attributes["kernel_shape"], f"b{i}": [groups * outs]}
            attributes["group"] = groups
        elif "pads" in attributes:
            attributes["ceil_mode"] = i // 3 % 2
        if op == "ConvTranspose" and "pads" in attributes:
            attributes["output_padding"] = random.integers(0, attributes["strides"]).tolist()
            own[f"x{i}"][2:] = [size + 1 for size in sizes]
        elif op == "AveragePool" and "pads" in attributes and i % 2:
            # ONNX Runtime 1.24 miscounts the padding unless that is the same on every side.
            attributes["pads"] = [min(attributes["kernel_shape"]) // 2] * 2 * len(sizes)
            attributes["count_include_pad"] = 1
        elif op == "MaxPool":
            attributes["storage_order"] = i % 2
            results.append(f"y{i}.indices")
        nodes.append(helper.make_node(op, list(own), results, **attributes))
        shapes |= own
    return nodes, {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}


class Windows(ModelTest):
    def test_random_attributes_match_on_one_device_and_when_split(self):
        for op in ["Conv", "ConvTranspose", "MaxPool", "AveragePool"]:
            nodes, inputs = random_nodes(op, 45)
            model = self.write(nodes, inputs)
            for options in SPLITS:
                with self.subTest(f"{op} {options}"):
                    self.check_against_peer(model, inputs, 1e-5, *options)

    def test_one_import_serves_every_size_of_image(self):
        random = np.random.default_rng(0)
        w = numpy_helper.from_array(random.normal(size=(3, 3, 3, 4)).astype("f4"), "w")
        nodes = [
            helper.make_node("Conv", ["x", "w"], ["a"], strides=[2, 3], auto_pad="SAME_UPPER"),
            helper.make_node(
                "MaxPool", ["a"], ["b"], kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1
            ),
            helper.make_node("ConvTranspose", ["b", "w"], ["y"], strides=[2, 2], pads=[1, 0, 0, 1]),
        ]
        model = self.save(nodes, {"x": ["n", 3, "height", "width"]}, initializers=[w])
        plait("import", model, "-o", self.folder / "model.json")
        for shape in [(1, 3, 4, 6), (2, 3, 13, 20), (3, 3, 16, 17)]:
            inputs = {"x": random.normal(size=shape).astype("f4")}
            got = run(self.folder / "model.json", inputs)["y"]
            np.testing.assert_allclose(got, reference(model)(inputs)["y"], 0, 1e-4, strict=True)

    def test_gradients_of_a_network_match_pytorch(self):
        def network(x, a, b, c):
            y = functional.conv2d(functional.pad(x, [2, 0, 1, 3]), a, None, (2, 1), 0, (1, 2))
            y = functional.max_pool2d(y.relu(), 3, 2, 1, 1, True)
            y = y + functional.conv2d(y, b, None, 1, 2, 1, 20)
            y = functional.conv_transpose2d(y, c, None, 2, 1, 1, 2)
            return functional.avg_pool2d(y, 3, 2, 1, True, False)

        pool = {"kernel": [3, 3], "strides": [2, 2], "padding": [1, 1], "ceil_mode": True}
        first = {"strides": [2, 1], "padding": [1, 2, 3, 0], "dilations": [1, 2]}
        last = {"strides": [2, 2], "padding": [1, 1, 0, 0], "groups": 2}
        # The first weight's gradient takes several runs of patches.
        shapes = {
            "x": [2, 30, 171, 150],
            "a": [20, 30, 3, 3],
            "b": [20, 1, 5, 5],
            "c": [20, 3, 3, 3],
        }
        # Small integers make exact ties, of which the first must win.
        random = np.random.default_rng(0)
        inputs = {n: random.integers(-2, 3, shape).astype("f4") for n, shape in shapes.items()}
        tensors = [
            torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs.values()
        ]
        y = network(*tensors)
        inputs["dy"] = random.normal(size=y.shape).astype("f4")
        wanted = [y, *torch.autograd.grad(y, tensors, torch.tensor(inputs["dy"]).double())]
        results = ["y", *(f"d{name}" for name in shapes)]
        graph = {
            "plait": 1,
            "inputs": [{"name": n, "dtype": "f32", "shape": x.shape} for n, x in inputs.items()],
            "nodes": [
                {"op": "conv", "in": ["x", "a"], "out": ["p"], **first},
                {"op": "relu", "in": ["p"], "out": ["q"]},
                {"op": "max_pool", "in": ["q"], "out": ["r"], **pool},
                {"op": "conv", "in": ["r", "b"], "out": ["s"], "padding": [2, 2], "groups": 20},
                {"op": "add", "in": ["r", "s"], "out": ["t"]},
                {"op": "conv_transpose", "in": ["t", "c"], "out": ["u"], **last},
                {"op": "avg_pool", "in": ["u"], "out": ["y"], **pool},
                {"op": "grad", "of": ["y"], "wrt": [*shapes], "seed": ["dy"], "out": results[1:]},
            ],
            "outputs": results,
        }
        path = self.folder / "network.json"
        path.write_text(json.dumps(graph))
        for options in SPLITS:
            got = run(path, inputs, *options)
            for name, tensor in zip(results, wanted, strict=True):
                want = tensor.numpy(force=True)
                limit = 1e-5 * np.abs(want).max()
                np.testing.assert_allclose(got[name], want, 0, limit, err_msg=f"{name} {options}")

    def test_a_norm_over_a_split_image_moves_only_its_statistics(self):
        nodes = [helper.make_node("GroupNormalization", ["x", "g", "g"], ["y"], num_groups=2)]
        model = self.save(nodes, {"x": [1, 4, 300, 300], "g": [4]}, opset=21)
        self.assertLess(plan(model, *SPLITS[1])["moved_bytes"], 1000)

    def test_mistakes_are_named(self):
        shapes = {"x": [1, 4, 5, 5], "w": [6, 2, 3, 3]}
        for op, attributes, words in [
            ("Conv", {}, "w needs 2 channels"),
            ("Conv", {"group": 2, "strides": [1]}, "strides has 1 entries"),
            ("Conv", {"group": 2, "strides": [0, 1]}, "must be positive"),
            ("Conv", {"group": 2, "dilations": [3, 1]}, "spans 7 along axis 2"),
            ("Conv", {"group": 2, "kernel_shape": [2, 2]}, "kernel_shape"),
            ("ConvTranspose", {"group": 4}, "divide into 4 groups"),
            ("MaxPool", {}, "kernel_shape"),
            ("AveragePool", {"kernel_shape": [0, 1]}, "at least 1"),
        ]:
            node = helper.make_node(op, ["x", "w"] if "Conv" in op else ["x"], ["y"], **attributes)
            with self.subTest(words), self.assertRaisesRegex(Refused, words):
                plan(self.save([node], shapes))
