"""Times calls from Python against ONNX Runtime's and `plait bench`: python_calls.py PLAIT"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import plait
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper


def median_seconds(call: Callable[[], Any], calls: int) -> float:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(case: str, ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> None:
    """The sides take turns. The ratio is the median of the rounds' own, with their quartiles."""
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    own, other = (statistics.median(times) * 1e6 for times in zip(*pairs, strict=True))
    low, ratio, high = statistics.quantiles(a / b for a, b in pairs)
    spread = f"{ratio:.3f} ({low:.2f} to {high:.2f})"
    print(f"| {case} | {own:,.1f} µs | {other:,.1f} µs | {spread} |", flush=True)


def compare_tiny_calls() -> None:
    a, b, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 4]) for name in "aby")
    graph = helper.make_graph([helper.make_node("Add", ["a", "b"], ["y"])], "add", [a, b], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    feed = {name: np.ones((1, 4), np.float32) for name in "ab"}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    peer = onnxruntime.InferenceSession(model.SerializeToString(), options)
    own = plait.InferenceSession(model.SerializeToString())
    theirs = partial(median_seconds, partial(peer.run, ["y"], feed), 5000)
    against = f"an addition, against ONNX Runtime {onnxruntime.__version__}"
    calls: dict[str, Callable[[], Any]] = {
        "InferenceSession": partial(own.run, ["y"], feed),
        "Session": partial(own.session.run, feed),
    }
    for name, call in calls.items():
        compare(
            f"`{name}.run` of {against}", partial(median_seconds, call, 5000), theirs, rounds=15
        )


def compare_minilm(program: str, batch: int, length: int, calls: int) -> None:
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    feed: dict[str, Any] = {"input_ids": ids, "attention_mask": ids**0, "token_type_ids": 0 * ids}

    # Where a session's weights happen to lie changes its speed, so each round has a new one.
    def ours() -> float:
        return median_seconds(partial(plait.InferenceSession(model).run, None, feed), calls)

    with tempfile.NamedTemporaryFile(suffix=".npz") as inputs:
        np.savez(inputs.name, **feed)
        command = [program, "bench", model, "-i", inputs.name, "--devices", "cpu", "--json"]

        def theirs() -> float:
            printed = subprocess.check_output(
                [*command, "--runs", str(calls)], stderr=subprocess.DEVNULL
            )
            return float(json.loads(printed)["median_ms"]) / 1e3

        compare(f"MiniLM at {batch}×{length}, against `plait bench`", ours, theirs, rounds=15)

    # `plait bench` times a bound run. Taking turns with one in this process leaves out most noise.
    session = plait.InferenceSession(model)
    hidden = np.empty((batch, length, 384), np.float32)
    bound = session.session.bind(feed, {"last_hidden_state": hidden})
    each = (
        partial(median_seconds, run, 1) for run in (partial(session.run, None, feed), bound.run)
    )
    compare("the same, against a bound run", next(each), next(each), rounds=10 * calls)


if __name__ == "__main__":
    print("| call | from Python | the other | ratio of times |\n|---|---|---|---|")
    compare_tiny_calls()
    compare_minilm(sys.argv[1], 1, 16, 200)
    compare_minilm(sys.argv[1], 8, 128, 10)
