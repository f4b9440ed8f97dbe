"""`plait serve`, as its clients meet it."""

import contextlib
import http.client
import json
import os
import re
import resource
import select
import signal
import socket
import subprocess
import tempfile
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
from program import PLAIT, SANITIZED, depends_on_memory_use

EMULATED = PLAIT.with_name("plait-emulated")
INFER = "/v2/models/model/infer"
JSON_LENGTH = "Inference-Header-Content-Length"
W = np.arange(12.0).reshape(3, 4)
PRODUCT = {
    "mesh": [{"name": "dp", "size": 2}],
    "inputs": [
        {"name": "x", "dtype": "f32", "shape": ["batch", 3], "placement": {"dp": {"shard": 0}}},
        {"name": "ids", "dtype": "i32", "shape": [2]},
    ],
    "params": [{"name": "w", "dtype": "f32", "shape": [3, 4], "value": W.tolist()}],
    "nodes": [
        {"op": "matmul", "in": ["x", "w"], "out": ["y"]},
        {"op": "gather", "in": ["y", "ids"], "out": ["picked"]},
    ],
    "outputs": ["y", "picked"],
}
# Its time is quadratic in the size of a request, so a megabyte or two can keep it busy for hours.
LOSS = {
    "inputs": [{"name": "x", "dtype": "f32", "shape": ["batch", 1]}],
    "nodes": [
        {"op": "constant", "value": 1, "out": ["scale"]},
        {"op": "clip_loss", "in": ["x", "x", "scale"], "out": ["loss"]},
    ],
    "outputs": ["loss"],
}
ECHO = {
    "inputs": [{"name": "x", "dtype": "f32", "shape": ["batch", 1]}],
    "nodes": [{"op": "neg", "in": ["x"], "out": ["y"]}],
    "outputs": ["y"],
}
# Each row of a request makes half a MiB of its answer.
COUNT = {
    **ECHO,
    "nodes": [{"op": "arange", "stop": "=batch*65536", "out": ["y"]}],
}
EMBEDDING, HEAD = np.random.default_rng(0).standard_normal((2, 50, 8)).round(2)
# This is a language model as exporters write one, with its past as an input.
EXPORT = {
    "inputs": [
        {"name": "input_ids", "dtype": "i64", "shape": ["b", "new"]},
        {"name": "past_key_values.0.key", "dtype": "f32", "shape": ["b", 1, "past", 8]},
    ],
    "params": [
        {"name": "embedding", "dtype": "f32", "shape": [50, 8], "value": EMBEDDING.tolist()},
        {"name": "head", "dtype": "f32", "shape": [8, 50], "value": HEAD.T.tolist()},
    ],
    "nodes": [
        {"op": "gather", "in": ["embedding", "input_ids"], "out": ["x"]},
        {"op": "reshape", "in": ["x"], "shape": ["b", 1, "new", 8], "out": ["q"]},
        {"op": "concat", "in": ["past_key_values.0.key", "q"], "axis": 2, "out": ["present.0.key"]},
        {
            "op": "attention",
            "in": ["q", "present.0.key", "present.0.key"],
            "causal": "bottom_right",
            "scale": 0.2,
            "out": ["heads"],
        },
        {"op": "reshape", "in": ["heads"], "shape": ["b", "new", 8], "out": ["y"]},
        {"op": "matmul", "in": ["y", "head"], "out": ["logits"]},
    ],
    "outputs": ["logits", "present.0.key"],
}
X = {"name": "x", "datatype": "FP32", "shape": [2, 3], "data": [1, 2, 3, 4, 5.5, 6]}
IDS = {"name": "ids", "datatype": "INT32", "shape": [2], "data": [1, 0]}
Y = (np.reshape(X["data"], (2, 3)) @ W).ravel().tolist()


def binary(tensor, size):
    described = {key: value for key, value in tensor.items() if key != "data"}
    return {**described, "parameters": {"binary_data_size": size}}


def encode(request, tail=None):
    """A request's body and headers."""
    text = request if isinstance(request, bytes) else json.dumps(request).encode()
    return (text, {}) if tail is None else (text + tail, {JSON_LENGTH: str(len(text))})


def raw(body, headers, path=INFER):
    fields = {"Host": "localhost", "Content-Length": len(body), **headers}
    lines = [f"POST {path} HTTP/1.1", *(f"{key}: {value}" for key, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


def zeros(rows, **parameters):
    x = binary({"name": "x", "datatype": "FP32", "shape": [rows, 1]}, 4 * rows)
    return encode({"inputs": [x], "parameters": parameters}, bytes(4 * rows))


def logits_after(tokens):
    keys = EMBEDDING[tokens]
    weights = np.exp(0.2 * keys @ keys[-1])
    return HEAD @ (weights @ keys / weights.sum())


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens[len(prompt) :]


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def tensor_bytes(response, body):
    return body[int(response.headers[JSON_LENGTH]) :]


def answer_on(connection):
    response = response_on(connection)
    return response.status, json.load(response)


GOOD = encode({"inputs": [X, IDS]})
ENDLESS = zeros(1 << 22)


class Served(unittest.TestCase):
    program, device = PLAIT, "cpu"

    def file(self, graph, name="model"):
        path = Path(self.enterContext(tempfile.TemporaryDirectory()), f"{name}.json")
        path.write_text(json.dumps({"plait": 1, **graph}))
        return path

    def launch(self, graph, *options):
        command = [self.program, "serve", self.file(graph), "--devices", self.device, *options]
        process = self.enterContext(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        self.addCleanup(process.kill)
        return process

    def serve(self, graph, *options):
        self.server = self.launch(graph, "--port", "0", *options)
        said = ""
        while "http://" not in said and (line := self.server.stderr.readline()):
            said += line
        self.assertRegex(said, r"serving .+ at http://127\.0\.0\.1:\d+")
        self.port = int(said.rpartition(":")[2])

    def connect(self, first_bytes=b""):
        connection = self.enterContext(socket.create_connection(("127.0.0.1", self.port), 60))
        connection.sendall(first_bytes)
        return connection

    def ask(self, path, body=None, headers=None, method=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 60)) as client:
            client.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
            response = client.getresponse()
            return response, response.read()

    def json(self, path, *request, status=200, **options):
        response, body = self.ask(path, *request, **options)
        self.assertEqual(response.status, status, body)
        self.assertEqual(response.headers["Content-Type"], "application/json")
        return json.loads(body)

    def metrics(self):
        text = self.ask("/metrics")[1].decode()
        return {name: float(value) for name, value in re.findall(r"^([^#\s]+) (\S+)$", text, re.M)}

    def until(self, condition):
        for _ in range(6000):
            if condition():
                return
            time.sleep(0.01)
        self.fail("it never happened")

    def until_load(self, running, waiting):
        wanted = {"plait_requests_running": running, "plait_requests_waiting": waiting}
        self.until(lambda: wanted.items() <= self.metrics().items())

    def assert_peak_within(self, mebibytes):
        if SANITIZED:
            return
        status = Path(f"/proc/{self.server.pid}/status").read_text()
        self.assertLessEqual(int(re.search(r"VmHWM:\s*(\d+)", status)[1]), mebibytes << 10)


class Protocol(Served):
    def test_health_and_metadata(self):
        self.serve(PRODUCT, "--name", "scores")
        self.assertEqual(self.json("/v2/health/live"), {"live": True})
        self.assertEqual(self.json("/v2/health/ready"), {"ready": True})
        self.assertIn("binary_tensor_data", self.json("/v2")["extensions"])
        head, nothing = self.ask("/v2?verbose=1", method="HEAD")
        self.assertEqual((head.status, nothing), (200, b""))
        self.assertTrue(self.json("/v2/models/scores/versions/1/ready")["ready"])
        model = self.json("/v2/models/scores")
        self.assertEqual(
            [(t["name"], t["datatype"], t["shape"]) for t in model["inputs"] + model["outputs"]],
            [
                ("x", "FP32", [-1, 3]),
                ("ids", "INT32", [2]),
                ("y", "FP32", [-1, 4]),
                ("picked", "FP32", [2, 4]),
            ],
        )

    def test_several_models_have_their_own_configs_and_statistics(self):
        self.serve(PRODUCT, self.file(ECHO, "echo"), f"my loss={self.file(LOSS)}")
        index = self.json("/v2/repository/index", b"")
        self.assertEqual([model["name"] for model in index], ["model", "echo", "my loss"])
        self.assertEqual({model["state"] for model in index}, {"READY"})
        self.assertEqual(self.json("/v2/repository/index", b'{"ready": true}'), index)
        config = self.json("/v2/models/echo/versions/1/config")
        self.assertEqual(config["max_batch_size"], 0)
        self.assertEqual(
            config["input"], [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1, 1]}]
        )

        self.assertEqual(self.json(INFER, *GOOD)["outputs"][0]["data"], Y)
        for _ in range(2):
            loss = self.json("/v2/models/my%20loss/infer", *zeros(2))["outputs"][0]["data"][0]
            self.assertAlmostEqual(loss, np.log(2), 6)
        self.json("/v2/models/echo/infer", *GOOD, status=400)
        every = self.json("/v2/models/stats")["model_stats"]
        counts = [
            (s["inference_count"], s["execution_count"], s["inference_stats"]["fail"]["count"])
            for s in every
        ]
        self.assertEqual(counts, [(1, 1, 0), (0, 0, 1), (2, 2, 0)])
        self.assertEqual(self.json("/v2/models/echo/stats")["model_stats"], [every[1]])

    def test_a_raw_request_is_the_bytes_of_the_only_input(self):
        self.serve(ECHO, self.file(PRODUCT, "two"))
        x = np.float32([1, 2, 3])
        response, body = self.ask(INFER, x.tobytes(), {JSON_LENGTH: "0"})
        self.assertEqual(tensor_bytes(response, body), (-x).tobytes())
        self.assertEqual(json.loads(body[: -x.nbytes])["outputs"][0]["shape"], [3, 1])
        for path, cause in [(INFER, "5 bytes"), ("/v2/models/two/infer", "one input")]:
            refusal = self.json(path, bytes(5), {JSON_LENGTH: "0"}, status=400)
            self.assertIn(cause, refusal["error"])

    def test_tensors_take_parameters_and_the_numbers_that_python_writes(self):
        self.serve(ECHO)
        typed = {"parameters": {"content_type": "np"}}
        x = {"name": "x", "datatype": "FP32", "shape": [4, 1], **typed}
        request = {
            "inputs": [{**x, "data": [np.inf, -np.inf, np.nan, 1e-300]}],
            "outputs": [{"name": "y", **typed}],
        }
        (y,) = self.json(INFER, *encode(request))["outputs"]
        self.assertEqual(y["data"], ["-Infinity", "Infinity", "NaN", 0])

    def test_long_lists_arrive_whole_beside_binary_tensors(self):
        twice = [*ECHO["nodes"], {"op": "neg", "in": ["y"], "out": ["z"]}]
        self.serve({**ECHO, "nodes": twice, "outputs": ["y", "z"]})
        outputs = [{"name": "z", "parameters": {"binary_data": True}}, {"name": "y"}]
        for rows in [5000, 250_001]:
            x = np.random.default_rng(rows).standard_normal((rows, 1), np.float32)
            tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}
            response, body = self.ask(INFER, *encode({"inputs": [tensor], "outputs": outputs}))
            self.assertEqual(tensor_bytes(response, body), x.tobytes())
            y = json.loads(body[: -x.nbytes])["outputs"][1]["data"]
            np.testing.assert_array_equal(np.float32(y), -x.ravel())

    def test_json_tensors_may_be_flat_or_nested(self):
        self.serve(PRODUCT)
        for data in [X["data"], [X["data"][:3], X["data"][3:]]]:
            request = {"id": 'a"1', "inputs": [IDS, {**X, "data": data}]}
            # This is the type that curl claims.
            form = {"Content-Type": "application/x-www-form-urlencoded"}
            answer = self.json(INFER, json.dumps(request) + " " * 10_000, form)
            self.assertEqual((answer["id"], answer["model_name"]), ('a"1', "model"))
            y, picked = answer["outputs"]
            self.assertEqual(y, {"name": "y", "datatype": "FP32", "shape": [2, 4], "data": Y})
            self.assertEqual(picked["data"], Y[4:] + Y[:4])

    def test_binary_and_json_tensors_mix(self):
        self.serve(PRODUCT)
        outputs = [{"name": "picked"}, {"name": "y", "parameters": {"binary_data": True}}]
        request = {"inputs": [{**binary(X, 24), "data": None}, IDS], "outputs": outputs}
        response, body = self.ask(INFER, *encode(request, np.float32(X["data"]).tobytes()))
        length = int(response.headers[JSON_LENGTH])
        picked, y = json.loads(body[:length])["outputs"]
        self.assertEqual(picked["data"], Y[4:] + Y[:4])
        self.assertEqual(y["parameters"], {"binary_data_size": 32})
        self.assertEqual(np.frombuffer(body[length:], np.float32).tolist(), Y)

    def test_only_the_outputs_asked_for_are_computed(self):
        self.serve(PRODUCT)
        request = {"inputs": [X, {**IDS, "data": [9, 9]}], "outputs": [{"name": "y"}]}
        self.assertEqual([y["data"] for y in self.json(INFER, *encode(request))["outputs"]], [Y])

    def test_every_type_comes_back_as_it_went(self):
        cases = {
            "f32": ("FP32", "<f4", [0.1, "NaN", "Infinity", "-Infinity", 3e38, -0.0]),
            "f16": ("FP16", "<f2", [0.5, -2, 65504]),
            "i64": ("INT64", "<i8", [2**63 - 1, -(2**63), 2**53 + 1]),
            "i32": ("INT32", "<i4", []),
            "u8": ("UINT8", "u1", [0, 255]),
            "bool": ("BOOL", "?", [True, False]),
        }
        declared = [{"name": name, "dtype": name, "shape": [f"n_{name}"]} for name in cases]
        self.serve({"inputs": declared, "nodes": [], "outputs": list(cases)})
        inputs = [
            {"name": name, "datatype": datatype, "shape": [len(data)], "data": data}
            for name, (datatype, _, data) in cases.items()
        ]
        self.assertEqual(self.json(INFER, *encode({"inputs": inputs}))["outputs"], inputs)

        parts = [np.array(data, dtype).tobytes() for _, dtype, data in cases.values()]
        packed = [binary(tensor, len(part)) for tensor, part in zip(inputs, parts, strict=True)]
        answer = self.json(INFER, *encode({"inputs": packed}, b"".join(parts)))
        self.assertEqual(answer["outputs"], inputs)
        request = {"inputs": inputs, "parameters": {"binary_data_output": True}}
        response, body = self.ask(INFER, *encode(request))
        self.assertEqual(body[int(response.headers[JSON_LENGTH]) :], b"".join(parts))
        bad_bool = encode({"inputs": packed}, b"".join(parts)[:-1] + b"\2")
        self.assertIn("2 does not fit in bool", self.json(INFER, *bad_bool, status=400)["error"])

    def test_a_bad_request_gets_400_and_the_cause(self):
        def with_x(**changes):
            return {"inputs": [{**X, **changes}, IDS]}

        def with_ids(data):
            return {"inputs": [X, {**IDS, "data": data}]}

        in_a_file = {"shared_memory_region": "weights.bin"}
        cases = [
            ("not JSON", b""),
            ("not JSON", GOOD[0][:-1]),
            ("not JSON", GOOD[0] + b"\0"),
            ("not JSON", b'{"id": "\xff"}'),
            ("nests past", b"[" * 100_000),
            ("100000 values", b"[" + b"{}," * 100_000 + b"0]"),
            ('"inputs" is repeated', b'{"inputs": [], "inputs": []}'),
            ("must be an object", []),
            ('no "inputs"', {}),
            ('unknown key "output"', {**with_x(), "output": []}),
            ('"id" in the request', {**with_x(), "id": 1}),
            ("ids (input): it is not fed", {"inputs": [X]}),
            ("fed twice", {"inputs": [X, X, IDS]}),
            ('unknown input "z"; the choices are x, ids', with_x(name="z")),
            ('unknown output "z"', {**with_x(), "outputs": [{"name": "z"}]}),
            ("asked for twice", {**with_x(), "outputs": [{"name": "y"}] * 2}),
            ('FP32, not "FP64"', with_x(datatype="FP64")),
            ("declared as", with_x(shape=[3, 2])),
            ("negative", with_x(shape=[-2, -3])),
            ("must hold sizes", with_x(shape=[2.5, 3])),
            ("x (input)", with_x(shape=[2**62, 2**62])),
            ("needs 3000000000000 values, not 6", with_x(shape=[10**12, 3])),
            ("must be a list", with_x(data=0)),
            ("not JSON", GOOD[0].replace(b"5.5", b"5 5")),
            ("not JSON", GOOD[0].replace(b"5.5", b"")),
            ("must hold numbers", with_x(data=["1"] * 6)),
            ("uneven", with_x(data=[[1, 2], [3, 4, 5, 6]])),
            ("uneven", with_x(data=[[1, 2, 3], 4, 5, 6])),
            ("uneven", with_x(data=[1, [2, 3, 4, 5, 6]])),
            ("nests as [3, 2]", with_x(data=[[1, 2], [3, 4], [5, 6]])),
            ("true is not FP32", with_x(data=[True] * 6)),
            ("not INT32", with_ids([0.5, 1])),
            ("does not fit in i32", with_ids([2**31, 1])),
            ("picked (gather)", with_ids([2, 1])),
            ('unknown key "shared_memory_region"', with_x(parameters=in_a_file)),
            ("either", with_x(parameters={"binary_data_size": 24}), bytes(24)),
            ("needs 24", {"inputs": [binary(X, 20), IDS]}, bytes(20)),
            ("only 20 bytes", {"inputs": [binary(X, 24), IDS]}, bytes(20)),
            ("last 4 bytes", {"inputs": [binary(X, 24), IDS]}, bytes(28)),
        ]
        self.serve(PRODUCT)
        for cause, *request in cases:
            with self.subTest(cause):
                self.assertIn(cause, self.json(INFER, *encode(*request), status=400)["error"])
        for length in ["-1", "x", "9999"]:
            refusal = self.json(INFER, GOOD[0], {JSON_LENGTH: length}, status=400)
            self.assertIn(JSON_LENGTH, refusal["error"])
        status, refusal = answer_on(self.connect(b"hello\r\n\r\n"))
        self.assertEqual(status, 400)
        self.assertIn("not valid HTTP", refusal["error"])
        self.json(INFER, GOOD[0], {"Content-Encoding": "gzip"}, status=415)
        self.assertEqual(self.json(INFER, *GOOD)["outputs"][0]["data"], Y)

    def test_no_path_leads_to_a_file(self):
        self.serve(PRODUCT)
        for path in ["/", "/model.json", "/v2/models/model.json", "/v2/models/model/versions/12"]:
            self.assertIn("unknown", self.json(path, status=404)["error"])
        self.json("/v2/repository/models/model/load", b"{}", status=404)
        self.assertIn("POST", self.json(INFER, status=405)["error"])
        self.assertIn("GET", self.json("/v2", method="DELETE", status=405)["error"])

    def test_a_connection_takes_pipelined_and_chunked_requests(self):
        self.serve(PRODUCT)
        connection = self.connect(raw(*GOOD) + raw(GOOD[0], {"Connection": "close"}))
        with connection.makefile("rb") as stream:
            self.assertEqual(stream.read().count(b"200 OK"), 2)
        answer = self.json(INFER, iter([GOOD[0][:9], GOOD[0][9:]]))
        self.assertEqual(answer["outputs"][0]["data"], Y)

    def test_a_client_that_expects_100_continue_gets_it(self):
        self.serve(PRODUCT)
        connection = self.connect(raw(GOOD[0], {"Expect": "100-continue"})[: -len(GOOD[0])])
        self.assertEqual(connection.recv(100), b"HTTP/1.1 100 Continue\r\n\r\n")
        connection.sendall(GOOD[0])
        self.assertEqual(answer_on(connection)[1]["outputs"][0]["data"], Y)

    def test_concurrent_clients_get_their_own_answers_and_are_counted(self):
        self.serve(PRODUCT)

        def check(seed):
            x = np.random.default_rng(seed).integers(0, 100, (2 + seed % 7, 3))
            request = {"inputs": [{**X, "shape": x.shape, "data": x.tolist()}, IDS]}
            y = self.json(INFER, *encode(request))["outputs"][0]
            self.assertEqual(y["data"], (x @ W).ravel().tolist())

        with ThreadPoolExecutor(16) as clients:
            list(clients.map(check, range(200)))
        self.json(INFER, b"{}", status=400)
        metrics = self.metrics()
        self.assertEqual(metrics['plait_responses_total{code="200"}'], 200)
        self.assertEqual(metrics['plait_responses_total{code="400"}'], 1)
        self.assertEqual(metrics['plait_inference_seconds_bucket{le="+Inf"}'], 200)
        self.assertGreater(metrics["plait_cached_plans"], 0)
        self.assertEqual(metrics["plait_reserved_bytes"], 0)


class Generation(Served):
    def test_the_capacity_of_an_exports_cache_can_be_fixed(self):
        self.serve(EXPORT, "--dim", "capacity=8")
        path = "/v2/models/model/generate"
        answer = self.json(path, *encode({"input_ids": [1, 2], "max_tokens": 3}))
        self.assertEqual(answer["output_ids"], continuation([1, 2], 3))
        self.json(path, *encode({"input_ids": [1] * 9}), status=400)

    GENERATE = "/v2/models/model/generate"

    def events(self, request):
        response, body = self.ask(self.GENERATE + "_stream", json.dumps(request))
        self.assertEqual(response.headers["Content-Type"], "text/event-stream; charset=utf-8")
        self.assertRegex(body, rb"\A(data: .+\n\n)+\Z")
        return [json.loads(line[6:]) for line in body.split(b"\n\n")[:-1]]

    def test_conversations_get_their_own_tokens_whole_or_as_events(self):
        self.serve(EXPORT)

        def check(seed):
            prompt = np.random.default_rng(seed).integers(50, size=1 + seed).tolist()
            want = continuation(prompt, 12)
            request = {"id": "a", "input_ids": prompt, "parameters": {"max_tokens": 12}}
            answer = self.json(self.GENERATE, json.dumps(request))
            self.assertEqual((answer["output_ids"], answer["finish_reason"]), (want, "length"))
            events = self.events({**request, "stop_tokens": [want[5]]})
            stopped = want[: want.index(want[5]) + 1]
            self.assertEqual([e["output_ids"] for e in events], [[token] for token in stopped])
            self.assertEqual((events[-1]["finish_reason"], events[-1]["id"]), ("stop", "a"))

        with ThreadPoolExecutor(8) as clients:
            list(clients.map(check, range(16)))

    def test_a_seed_decides_the_draws(self):
        self.serve(EXPORT)
        requests = [{"input_ids": [1], "temperature": 5, "seed": seed} for seed in [1, 1, 2]]
        first, same, other = (self.json(self.GENERATE, json.dumps(r)) for r in requests)
        self.assertEqual(first, same)
        self.assertNotEqual(first, other)

    def test_an_export_still_takes_its_past_for_inference(self):
        self.serve(EXPORT)
        ids = {"name": "input_ids", "datatype": "INT64", "shape": [1, 1], "data": [7]}
        past = {"name": "past_key_values.0.key", "datatype": "FP32", "shape": [1, 1, 1, 8]}
        request = {"inputs": [ids, {**past, "data": EMBEDDING[3].tolist()}]}
        logits = self.json(INFER, *encode(request))["outputs"][0]["data"]
        np.testing.assert_allclose(logits, logits_after([3, 7]), atol=1e-5)

    def test_a_bad_prompt_gets_400_and_the_cause(self):
        self.serve(EXPORT, self.file(ECHO, "echo"))
        for cause, request in [
            ("no tokenizer", {"text_input": "hello"}),
            ("at least one token", {"input_ids": []}),
            ("vocabulary of 50", {"input_ids": [50]}),
            ("flat list", {"input_ids": [[1]]}),
            ("max_tokens", {"input_ids": [1], "max_tokens": 0}),
            ("temperature", {"input_ids": [1], "temperature": -1}),
            ('unknown key "beams"', {"input_ids": [1], "parameters": {"beams": 2}}),
        ]:
            for path in [self.GENERATE, self.GENERATE + "_stream"]:
                self.assertIn(cause, self.json(path, json.dumps(request), status=400)["error"])
        refusal = self.json("/v2/models/echo/generate", b'{"input_ids": [1]}', status=400)
        self.assertIn("not a decoder", refusal["error"])

    def test_a_stream_ends_with_its_client_or_with_an_error_at_its_deadline(self):
        endless = {"input_ids": [1], "max_tokens": 1 << 20}
        self.serve(EXPORT)
        connection = self.connect(raw(*encode(endless), self.GENERATE + "_stream"))
        self.assertIn(b"200 OK", connection.recv(100))
        connection.close()
        self.until(lambda: self.metrics()["plait_reserved_bytes"] == 0)
        self.serve(EXPORT, "--timeout", "1")
        self.assertIn("(--timeout)", self.events(endless)[-1]["error"])


class Limits(Served):
    def test_a_large_body_gets_413_however_it_is_sent(self):
        self.serve(PRODUCT, "--max-body", "1KiB")
        self.json(INFER, GOOD[0].ljust(1024))
        for body in [GOOD[0].ljust(1025), bytes(1 << 22), iter([bytes(1000)] * 2)]:
            self.assertIn("1024 bytes", self.json(INFER, body, status=413)["error"])
        for expectation in [{}, {"Expect": "100-continue"}]:
            unsent = raw(b"", {"Content-Length": 1 << 40, **expectation})
            self.assertEqual(answer_on(self.connect(unsent))[0], 413)

    def test_a_full_queue_gets_503_and_abandoned_requests_leave_it(self):
        self.serve(LOSS, "--concurrency", "1", "--max-queue", "1")
        running = self.connect(raw(*ENDLESS))
        self.until_load(running=1, waiting=0)
        abandoned = self.connect(raw(*zeros(2)))
        self.until_load(running=1, waiting=1)
        self.assertIn("queue is full", self.json(INFER, *zeros(2), status=503)["error"])
        self.json("/v2/health/ready")

        abandoned.close()
        self.until_load(running=1, waiting=0)
        patient = self.connect(raw(*zeros(2)))
        self.until_load(running=1, waiting=1)
        running.close()
        self.assertAlmostEqual(answer_on(patient)[1]["outputs"][0]["data"][0], np.log(2), 6)

    def test_too_many_connections_get_503(self):
        self.serve(PRODUCT, "--max-connections", "1", "--client-timeout", "600")
        first = self.connect()
        status, refusal = answer_on(self.connect())
        self.assertEqual(status, 503)
        self.assertIn("--max-connections", refusal["error"])
        first.sendall(raw(*GOOD))
        self.assertEqual(answer_on(first)[0], 200)

    def test_a_stalled_client_gives_its_connection_to_a_new_one(self):
        self.serve(PRODUCT, "--max-connections", "1", "--client-timeout", "5")
        stalled = self.connect(raw(*GOOD)[:-5])
        self.until(lambda: self.ask("/v2")[0].status == 200)
        self.assertIn("another needs its connection", answer_on(stalled)[1]["error"])

    def test_a_small_request_does_not_wait_behind_large_ones(self):
        self.serve(LOSS, "--threads", "2")
        for _ in range(2):
            self.connect(raw(*ENDLESS))
        self.until_load(running=1, waiting=1)
        self.assertAlmostEqual(self.json(INFER, *zeros(2))["outputs"][0]["data"][0], np.log(2), 6)

    def test_the_timeout_counts_the_time_in_the_queue(self):
        self.serve(COUNT, "--timeout", "1", "--max-memory", "128MiB", "--client-timeout", "600")
        large = zeros(120, binary_data_output=True)
        self.assertEqual(response_on(self.connect(raw(*large))).status, 200)
        # That answer is not read, so these never get the memory to run.
        for connection in [self.connect(raw(*large)) for _ in range(4)]:
            self.assertIn("timeout of 1 s", answer_on(connection)[1]["error"])
        self.assertEqual(self.metrics()["plait_runs_total"], 1)

    @depends_on_memory_use
    def test_the_runs_of_all_models_stay_within_one_budget(self):
        nodes = [
            {"op": "transpose", "in": ["x"], "perm": [1, 0], "out": ["row"]},
            {"op": "matmul", "in": ["x", "row"], "out": ["square"]},
            {"op": "matmul", "in": ["square", "x"], "out": ["y"]},
        ]
        square = {**ECHO, "nodes": nodes}
        self.serve(square, self.file(square, "other"), "--max-memory", "128MiB")
        # Each run takes about 60 MiB.
        paths = [INFER, "/v2/models/other/infer"] * 4
        waiting = [self.connect(raw(*zeros(4000 + i), path)) for i, path in enumerate(paths)]
        self.assertEqual({answer_on(connection)[0] for connection in waiting}, {200})
        self.assert_peak_within(128)

    def test_answers_that_nobody_reads_stay_within_the_budget(self):
        self.serve(COUNT, "--max-memory", "128MiB", "--client-timeout", "1")
        large = zeros(40, binary_data_output=True)
        for _ in range(12):
            self.connect(raw(*large))
        for rows in [1, 40]:
            response, body = self.ask(INFER, *zeros(rows, binary_data_output=True))
            self.assertEqual(tensor_bytes(response, body), np.arange(rows << 16).tobytes())
        self.until(lambda: self.metrics()["plait_runs_total"] >= 14)
        self.assert_peak_within(128)

    def test_large_uploads_take_turns_within_the_budget(self):
        self.serve(ECHO, "--max-memory", "128MiB")
        request = zeros(4 << 20, binary_data_output=True)
        with ThreadPoolExecutor(12) as clients:
            statuses = set(clients.map(lambda _: self.ask(INFER, *request)[0].status, range(12)))
        self.assertEqual(statuses, {200})
        self.assertIn("(--max-memory)", self.json(INFER, *zeros(15 << 20), status=413)["error"])
        self.assert_peak_within(128)

    def test_a_request_whose_inputs_leave_no_room_for_its_run_gets_503(self):
        wide = {"op": "concat", "in": ["x"] * 4, "axis": 1, "out": ["y"]}
        self.serve({**ECHO, "nodes": [wide]}, "--max-memory", "128MiB")
        self.assertIn("no memory to run", self.json(INFER, *zeros(5 << 20), status=503)["error"])

    def test_a_run_that_fits_only_without_its_small_input_gets_503(self):
        wide = [{"op": "expand", "in": ["x"], "shape": ["batch", 100], "out": ["wide"]}]
        wide += [{"op": "neg", "in": ["wide"], "out": ["y"]}]
        self.serve({**ECHO, "nodes": wide}, "--max-memory", "128MiB")
        largest = int(self.metrics()["plait_budget_bytes"]) // 16 * 15
        self.assertIn("no memory", self.json(INFER, *zeros(largest // 402), status=503)["error"])

    def test_uploads_without_lengths_do_not_wait_for_each_other_for_ever(self):
        self.serve(ECHO, "--max-memory", "128MiB", "--client-timeout", "600")
        halfway = threading.Barrier(3)

        def chunks():
            yield bytes(12 << 20)
            halfway.wait()
            yield bytes(12 << 20)

        with ThreadPoolExecutor(3) as clients:
            answers = clients.map(lambda _: self.ask(INFER, chunks(), {JSON_LENGTH: "0"}), range(3))
            self.assertEqual({response.status for response, _ in answers}, {200, 503})

    def test_a_slow_reader_keeps_its_answer_while_another_request_needs_the_memory(self):
        self.serve(COUNT, "--max-memory", "128MiB", "--client-timeout", "1")
        request = raw(*zeros(120, binary_data_output=True))
        reader = response_on(self.connect(request))
        waiting = self.connect(request)
        body = reader.read(20 << 20)  # The socket's buffer grows, and then takes more only seldom.
        for _ in range(30):
            time.sleep(0.05)
            body += reader.read(16 << 10)
        self.assertEqual(tensor_bytes(reader, body + reader.read()), np.arange(120 << 16).tobytes())
        self.assertEqual(response_on(waiting).status, 200)

    def test_paused_and_announced_uploads_keep_nobody_out(self):
        self.serve(ECHO, "--max-memory", "128MiB", "--client-timeout", "600")
        paused = [self.connect(raw(*zeros(1000))[:-5]) for _ in range(66)]
        for _ in range(66):
            self.connect(raw(b"", {"Content-Length": 40 << 20}))
        self.until_load(running=0, waiting=132)
        self.assertEqual(self.ask(INFER, *zeros(4 << 20, binary_data_output=True))[0].status, 200)
        for connection in paused:
            connection.sendall(bytes(5))
            self.assertEqual(answer_on(connection)[0], 200)

    def test_a_stalled_upload_gives_its_memory_to_another(self):
        self.serve(ECHO, "--max-memory", "128MiB", "--client-timeout", "5")
        request = zeros(7 << 20, binary_data_output=True)
        stalled = self.connect(raw(*request)[:-5])
        self.until(lambda: self.metrics()["plait_reserved_bytes"] >= 28 << 20)
        self.assertEqual(self.ask(INFER, *request)[0].status, 200)
        self.assertIn("need its memory", answer_on(stalled)[1]["error"])

    def test_steady_clients_may_take_longer_than_either_timeout(self):
        self.serve(COUNT, "--client-timeout", "1", "--timeout", "1")
        request = raw(*zeros(16, binary_data_output=True))
        reader, writer = response_on(self.connect(request)), self.connect(request[:-64])
        body = b""
        for _ in range(32):
            time.sleep(0.05)
            body += reader.read(200_000)
            writer.sendall(bytes(2))
        self.assertEqual(tensor_bytes(reader, body + reader.read()), np.arange(1 << 20).tobytes())
        self.assertEqual(response_on(writer).status, 200)

    def test_a_run_past_its_timeout_or_memory_is_refused(self):
        self.serve(LOSS, "--timeout", "0.05")
        self.assertIn("timeout", self.json(INFER, *ENDLESS, status=504)["error"])
        self.serve(COUNT, "--max-memory", "8MiB")
        refusal = self.json(INFER, *zeros(16), status=400)["error"]
        self.assertIn("(--max-memory)", refusal)

    def test_requests_change_no_param_and_need_no_cache(self):
        doubled = [*PRODUCT["nodes"], {"op": "add", "in": ["w", "w"], "out": ["twice"]}]
        self.serve({**PRODUCT, "nodes": doubled, "updates": {"w": "twice"}}, "--cache", "0")
        for _ in range(2):
            self.assertEqual(self.json(INFER, *GOOD)["outputs"][0]["data"], Y)
        self.assertEqual(self.metrics()["plait_cached_bytes"], 0)

    @depends_on_memory_use
    def test_memory_that_runs_out_gets_503_and_the_next_request_its_answer(self):
        self.serve(COUNT)
        self.assertEqual(self.ask(INFER, *zeros(1))[0].status, 200)
        pages = int(Path(f"/proc/{self.server.pid}/statm").read_text().split()[0])
        most = pages * resource.getpagesize() + (400 << 20)
        resource.prlimit(self.server.pid, resource.RLIMIT_AS, (most, most))
        self.assertIn("out of memory", self.json(INFER, *zeros(1024), status=503)["error"])
        self.assertEqual(self.ask(INFER, *zeros(1))[0].status, 200)

    def test_a_client_that_stops_or_never_ends_its_head_is_dropped(self):
        self.serve(PRODUCT, "--client-timeout", "0.2")
        connection = self.connect(f"POST {INFER} HTTP/1.1\r\nHost: ".encode())
        while not select.select([connection], [], [], 0.02)[0]:
            connection.sendall(b"x")
        self.assertEqual(answer_on(connection)[0], 408)
        self.assertEqual(answer_on(self.connect(raw(*GOOD)[:-5]))[0], 408)
        self.assertEqual(self.connect().recv(1), b"")

    def test_a_client_that_does_not_read_is_dropped(self):
        count = {"op": "arange", "stop": 1 << 22, "out": ["y"]}
        self.serve({"inputs": [], "nodes": [count], "outputs": ["y"]}, "--client-timeout", "0.5")
        request = {"inputs": [], "parameters": {"binary_data_output": True}}
        connection = self.connect(raw(*encode(request)))
        select.select([connection], [], [])
        self.server.terminate()
        self.assertEqual(self.server.wait(60), 0)
        self.assertRaises(http.client.IncompleteRead, answer_on, connection)


class Lifetime(Served):
    def refuses_connections(self):
        try:
            self.connect().close()
        except ConnectionError:
            return True
        return False

    def test_sigterm_finishes_the_requests_in_flight(self):
        self.serve(LOSS, "--concurrency", "1", "--client-timeout", "600")
        idle = self.connect()
        running = self.connect(raw(*ENDLESS))
        self.until_load(running=1, waiting=0)
        queued = self.connect(raw(*zeros(2)))
        arriving = self.connect(raw(*zeros(3))[:-5])
        self.until_load(running=1, waiting=2)

        self.server.terminate()
        self.until(self.refuses_connections)
        self.assertEqual(idle.recv(1), b"")
        arriving.sendall(bytes(5))
        running.close()
        for rows, connection in [(2, queued), (3, arriving)]:
            loss = answer_on(connection)[1]["outputs"][0]["data"][0]
            self.assertAlmostEqual(loss, np.log(rows), 6)
        self.assertEqual(self.server.wait(60), 0)

    @unittest.skipUnless(EMULATED.exists(), "the emulated GPUs are not built")
    def test_readiness_fails_once_a_gpu_is_lost(self):
        self.program, self.device = EMULATED, "cuda:0"
        self.enterContext(mock.patch.dict(os.environ, PLAIT_EMULATED_FAULT="2"))
        self.serve(ECHO)
        self.json(INFER, *zeros(2))
        self.json("/v2/health/ready")
        self.assertIn("the GPU is lost", self.json(INFER, *zeros(2), status=500)["error"])
        for path in ["/v2/health/ready", "/v2/models/model/ready"]:
            self.assertFalse(self.json(path, status=503)["ready"])
        self.assertEqual(self.json("/v2/repository/index", b"")[0]["state"], "UNAVAILABLE")
        self.json("/v2/health/live")

    def test_a_second_signal_does_not_wait(self):
        self.serve(LOSS)
        self.connect(raw(*ENDLESS))
        self.until_load(running=1, waiting=0)
        self.server.send_signal(signal.SIGINT)
        self.until(self.refuses_connections)
        self.server.terminate()
        self.assertEqual(self.server.wait(60), -signal.SIGTERM)

    def test_it_says_why_it_cannot_start(self):
        self.serve(PRODUCT)
        for options, status, cause in [
            (["--port", str(self.port)], 1, "already in use"),
            (["--port", "70000"], 2, "--port"),
            (["--port", "0", "--name", "a/b"], 2, "--name"),
            (["--port", "0", "--name", ""], 2, "--name"),
            (["--port", "0", self.file(ECHO)], 2, 'two models are named "model"'),
            (["--port", "0", "--name", "a", self.file(ECHO, "b")], 2, "for one model"),
        ]:
            other = self.launch(PRODUCT, *options)
            self.assertIn(cause, other.communicate(timeout=60)[1])
            self.assertEqual(other.returncode, status)

    def test_every_option_is_documented(self):
        docs = PLAIT.parents[1] / "docs"
        manual = (docs / "serving.md").read_text() + (docs / "cli.md").read_text()
        usage = subprocess.check_output([PLAIT, "serve", "--help"], text=True)
        for option in re.findall(r"--[a-z-]+", usage):
            self.assertIn(option, manual)
