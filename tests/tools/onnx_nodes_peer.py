"""The node tests that come with the ONNX package."""

import collections
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx_support import MANUAL, ModelTest, Refused, listed, run

# These expect the very mask that NumPy's generator draws, which the specification does not ask for.
RANDOM = {"test_training_dropout", "test_training_dropout_default"}
FOLDER = Path(onnx.__file__).parent / "backend/test/data/node"
CASES = sorted(case for case in FOLDER.iterdir() if case.name not in RANDOM)
DTYPES = {1, 2, 6, 7, 9, 10, 16}

# Plait plans before it runs, so these inputs, which tests feed, must be constants, as in models.
DECIDE_SHAPES = {
    **dict.fromkeys(["Expand", "Reshape", "Split", "Squeeze", "Tile", "Unsqueeze", "CumSum"], [1]),
    **dict.fromkeys(["OneHot", "SplitToSequence", "TopK"], [1]),
    **{op: [1] for op in listed("In full") if op.startswith("Reduce")},
    "ConstantOfShape": [0],
    "Dropout": [1, 2],
    "If": [0],
    "Loop": [0, 1],
    "Pad": [1, 3],
    "Range": [0, 1, 2],
    "Resize": [1, 2, 3],
    "Slice": [1, 2, 3, 4],
}


def is_claimed(model, operators):
    graph = model.graph
    types = {x.type.tensor_type.elem_type for x in [*graph.input, *graph.output]}
    types |= {a.i for n in graph.node if n.op_type == "Cast" for a in n.attribute if a.name == "to"}
    opset = max(entry.version for entry in model.opset_import)
    return {n.op_type for n in graph.node} <= operators and types <= DTYPES and 11 <= opset <= 25


def load(case, kind, declared):
    files = [case / f"test_data_set_0/{kind}_{i}.pb" for i in range(len(declared))]
    tensors = [numpy_helper.to_array(onnx.load_tensor(file)) for file in files]
    return {x.name: tensor for x, tensor in zip(declared, tensors, strict=True)}


def fix_shapes(model, inputs):
    for node in model.graph.node:
        for i in DECIDE_SHAPES.get(node.op_type, []):
            if i < len(node.input) and node.input[i] in inputs:
                value = inputs.pop(node.input[i])
                model.graph.initializer.append(numpy_helper.from_array(value, node.input[i]))


def check(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.dtype, got.shape)
    if want.dtype.kind in "iub":
        return np.testing.assert_array_equal(got, want)
    # These are the tolerances of ONNX's own runner.
    rtol = 2**-6 if want.dtype.name == "bfloat16" else 1e-3
    np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), rtol, 1e-7)


class NodeTests(ModelTest):
    def attempt(self, case):
        """Returns the model, and what stopped it from passing."""
        model = onnx.load(case / "model.onnx")
        path = self.folder / f"{case.name}.onnx"
        declared = [*model.graph.input, *model.graph.output]
        plain = all(x.type.tensor_type.elem_type in DTYPES for x in declared)
        inputs = load(case, "input", model.graph.input) if plain else {}
        fix_shapes(model, inputs)
        onnx.save(model, path)
        try:
            got = run(path, inputs, "--threads", "1")
            for name, want in load(case, "output", model.graph.output).items():
                check(got[name], want)
        except (Refused, AssertionError) as error:
            return model, error
        return model, None

    def test_each_passes_or_is_refused_by_name(self):
        in_full = listed("In full")
        counts = collections.Counter()
        with ThreadPoolExecutor(2) as pool:
            for case, (model, error) in zip(CASES, pool.map(self.attempt, CASES), strict=True):
                counts["refused" if error else "pass"] += 1
                with self.subTest(case.name):
                    if error and (is_claimed(model, in_full) or not isinstance(error, Refused)):
                        raise error
                    if error:
                        self.assertRegex(
                            str(error), r"not supported|opset \d+|\w \(\w+\)( and \d+ more)?: "
                        )
        print(counts)
        self.assertIn(f"{counts['pass']:,} pass and {counts['refused']:,} are refused", MANUAL)
