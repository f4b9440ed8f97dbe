"""Starts `plait serve`, and has the graphs and requests that its tests share."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

import numpy as np
from program import PLAIT, SANITIZED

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
