"""The server's limits on memory, time and clients."""

import http.client
import resource
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from program import depends_on_memory_use
from serve_support import (
    ECHO,
    ENDLESS,
    GOOD,
    INFER,
    JSON_LENGTH,
    LOSS,
    PRODUCT,
    Served,
    Y,
    answer_on,
    encode,
    raw,
    response_on,
    tensor_bytes,
    zeros,
)

# Each row of a request makes half a MiB of its answer.
COUNT = {
    **ECHO,
    "nodes": [{"op": "arange", "stop": "=batch*65536", "out": ["y"]}],
}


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
        self.serve(LOSS, "--threads", "1")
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

    def test_a_large_request_is_not_starved_by_medium_ones(self):
        self.serve(COUNT, "--max-memory", "128MiB", "--client-timeout", "600")
        medium = raw(*zeros(40, binary_data_output=True))
        held = response_on(self.connect(medium))
        large = self.connect(raw(*zeros(160, binary_data_output=True)))
        # Each answer is read only once the next is made, unless the server holds that one back.
        while not select.select([large], [], [], 0)[0]:
            following = self.connect(medium)
            served = select.select([following], [], [], 0.5)[0]
            self.assertEqual(self.ask(INFER, *zeros(1, binary_data_output=True))[0].status, 200)
            held.read()
            if not served and select.select([large, following], [], [])[0] == [large]:
                break
            held = response_on(following)
        self.assertEqual(response_on(large).status, 200)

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
