"""The server's endpoints, tensors and HTTP, as its clients meet them."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from serve_support import (
    ECHO,
    GOOD,
    IDS,
    INFER,
    JSON_LENGTH,
    LOSS,
    PRODUCT,
    Served,
    W,
    X,
    Y,
    answer_on,
    binary,
    encode,
    raw,
    tensor_bytes,
    zeros,
)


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
        def echo(name, shape):
            return self.file({**ECHO, "inputs": [{**ECHO["inputs"][0], "shape": shape}]}, name)

        others = echo("batched", ["batch", 2, "n"]), echo("open", ["batch", "m", "n"])
        self.serve(ECHO, self.file(PRODUCT, "two"), *others)
        response, body = self.ask("/v2/models/batched/infer", bytes(24), {JSON_LENGTH: "0"})
        self.assertEqual(response.headers["Content-Type"], "application/octet-stream")
        self.assertEqual(json.loads(body[:-24])["outputs"][0]["shape"], [1, 2, 3])
        x = np.float32([1, 2, 3])
        response, body = self.ask(INFER, x.tobytes(), {JSON_LENGTH: "0"})
        self.assertEqual(tensor_bytes(response, body), (-x).tobytes())
        self.assertEqual(json.loads(body[: -x.nbytes])["outputs"][0]["shape"], [3, 1])
        for name, cause in [("model", "5 bytes"), ("two", "one input"), ("open", "sizes")]:
            refusal = self.json(
                f"/v2/models/{name}/infer", bytes(5), {JSON_LENGTH: "0"}, status=400
            )
            self.assertIn(cause, refusal["error"])

    def test_an_optional_input_keeps_its_default_unless_it_is_fed(self):
        self.serve({**PRODUCT, "optional_inputs": ["w", "size"]})
        described = self.json("/v2/models/model/config")["input"][-1]
        self.assertEqual((described["name"], described["optional"]), ("w", True))
        w = {"name": "w", "datatype": "FP32", "shape": [3, 4]}
        for factor in [2, 3]:
            request = {"inputs": [X, IDS, {**w, "data": (factor * W).tolist()}]}
            y = self.json(INFER, *encode(request))["outputs"][0]["data"]
            self.assertEqual(y, [factor * value for value in Y])
            self.assertEqual(self.json(INFER, *GOOD)["outputs"][0]["data"], Y)
        folded = encode({"inputs": [X, IDS, {**IDS, "name": "size"}]})
        self.assertIn("decides a shape", self.json(INFER, *folded, status=400)["error"])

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
            ("not [18446744073709551615", with_x(shape=[2**64 - 1, 3])),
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

    def test_empty_lines_before_a_request_are_ignored(self):
        self.serve(PRODUCT)
        connection = self.connect(b"\r\n" + raw(*GOOD) + b"\r")
        self.assertEqual(answer_on(connection)[0], 200)
        connection.sendall(b"\n\r\n" + raw(*GOOD) + b"\r\n")
        self.assertEqual(answer_on(connection)[0], 200)
        connection.shutdown(socket.SHUT_WR)
        self.assertEqual(connection.recv(1), b"")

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
