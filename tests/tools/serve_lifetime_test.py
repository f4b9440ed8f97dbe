"""How the server starts, stops and loses a device."""

import os
import re
import signal
import subprocess
import unittest
from unittest import mock

import numpy as np
from program import PLAIT
from serve_support import ECHO, ENDLESS, INFER, LOSS, PRODUCT, Served, answer_on, raw, zeros

EMULATED = PLAIT.with_name("plait-emulated")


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

    def test_too_little_memory_is_refused_with_a_limit_that_would_do(self):
        w = {"name": "w", "dtype": "f32", "shape": [1, 1 << 21], "value": 1}
        nodes = [{"op": "matmul", "in": ["x", "w"], "out": ["wide"]}]
        nodes += [{"op": "sum", "in": ["wide"], "out": ["y"]}]
        graph = {**ECHO, "params": [w], "nodes": nodes}
        second = self.file(graph, "second")
        for limit in ["1MiB", "12MiB"]:
            said = self.launch(graph, second, "--max-memory", limit).communicate(timeout=60)[1]
            enough = re.search(r"a limit of (\d+MiB) would hold", said)
            self.assertTrue(enough, said)
            self.serve(graph, second, "--max-memory", enough[1])

    def test_every_option_is_documented(self):
        docs = PLAIT.parents[1] / "docs"
        manual = (docs / "serving.md").read_text() + (docs / "cli.md").read_text()
        usage = subprocess.check_output([PLAIT, "serve", "--help"], text=True)
        for option in re.findall(r"--[a-z-]+", usage):
            self.assertIn(option, manual)
