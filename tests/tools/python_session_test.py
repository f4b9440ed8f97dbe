"""Sessions in Python: their arrays, errors, threads, signals and memory."""

import concurrent.futures
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import unittest
from pathlib import Path

import numpy as np
import plait
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

X = np.arange(6, dtype=np.float32).reshape(3, 2)


def doubling(dtype="f32", **options):
    graph = plait.Graph()
    x = graph.input("x", dtype, ["n", 2])
    graph.output("twice", x + x)
    graph.output("same", x)
    return plait.Session(graph, **options)


def endless(mesh=1, **options):
    """A run takes hours. Only the last position has work, so the caller may be left to wait."""
    graph = plait.Graph({"dp": mesh})
    rows = 2**22
    x = plait.expand(graph.param("x", "f32", [8], value=1), [rows, 8])
    x = plait.redistribute(x, {"dp": plait.Shard(0, sizes=[0] * (mesh - 1) + [rows])})
    graph.output("loss", plait.clip_loss(x, x, 1.0))
    return plait.Session(graph, **options)


def fitting():
    graph = plait.Graph()
    w = graph.param("w", "f32", [2], value=0)
    loss = plait.sum((w - graph.input("target", "f32", [2])) ** 2)
    plait.sgd(loss, [w], lr=0.25, momentum=0.5)
    graph.output("loss", loss)
    return graph


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def live_objects():
    sys._clear_internal_caches()
    gc.collect()
    return sys.getallocatedblocks()


class InFolder(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))


class Arrays(unittest.TestCase):
    def test_an_input_may_have_any_layout_and_any_type_that_converts(self):
        session = doubling()
        frozen, unaligned = X.copy(), np.frombuffer(bytes(1) + X.tobytes(), np.float32, offset=1)
        frozen.flags.writeable = False
        views = [np.asfortranarray(X), X[::-1], np.broadcast_to(X[1], (4, 2)), X[:0], frozen]
        others = [X.astype(">f4"), X.astype(np.float64), X.astype(np.int8), X.tolist()]
        for x in [*views, *others, unaligned.reshape(3, 2)]:
            for outputs in None, ["twice"]:
                got = session.run({"x": x}, outputs)["twice"]
                assert_array_equal(got, 2 * np.float32(x), strict=True)

    def test_bad_inputs_are_refused_by_name(self):
        session = doubling("i32")
        for inputs, message in [
            ({}, "x"),
            ({"x": [[1, 2]], "y": 1}, 'no input "y"'),
            ({"x": X}, r"x \(input\).*f32"),
            ({"x": [[2**31, 0]]}, r"x \(input\).*does not fit"),
            ({"x": [1, 2]}, r"x \(input\)"),
            ({"x": [[1], [1, 2]]}, "x: "),
            ({"x": "text"}, "x: expected real numbers"),
            ({"x": X * 1j}, "x: expected real numbers"),
            ({"x": None}, "x: expected real numbers"),
        ]:
            for outputs in None, ["twice"]:
                self.assertRaisesRegex(ValueError, message, session.run, inputs, outputs)
        self.assertRaisesRegex(ValueError, '"twice"', session.run, {"x": [[1, 2]]}, ["twic"])

    def test_a_bound_run_reads_and_writes_the_callers_arrays(self):
        x, y = X.copy(), np.zeros((2, 3), np.float32)
        run = doubling().bind({"x": x}, {"twice": y.T})
        x += 1
        run.run()
        assert_array_equal(y.T, 2 * X + 2)
        for copied in X.astype(np.float64), X[::-1], X.tolist():
            self.assertRaises(ValueError, doubling().bind, {"x": copied}, {"twice": y.T})

    def test_an_output_is_written_in_place_unless_that_would_be_wrong(self):
        session, y = doubling(), np.zeros_like(X)
        outputs = session.run({"x": X}, out={"twice": y})
        self.assertIs(outputs["twice"], y)
        assert_array_equal([y, outputs["same"]], [2 * X, X])
        frozen, both = np.frombuffer(X.tobytes(), X.dtype).reshape(3, 2), np.zeros((4, 2), "f")
        repeated = np.lib.stride_tricks.as_strided(y, strides=(0, 4))
        for bad in frozen, y[:2], y.astype(np.float16), y.tolist(), repeated, both[1:]:
            self.assertRaisesRegex(
                ValueError, "twice", session.run, {"x": both[:3]}, out={"twice": bad}
            )

    def test_an_array_outlives_its_session_and_later_runs(self):
        session, x = doubling(), X.copy()
        outputs = session.run({"x": x})
        x[:] = -1
        session.run({"x": x})
        del session
        gc.collect()
        doubling().run({"x": x})
        assert_array_equal([outputs["twice"], outputs["same"]], [2 * X, X])
        outputs["same"] += 1

    def test_bf16_comes_back_as_f32(self):
        got = doubling("bf16").run({"x": [[1, 1 + 2**-9]]})["twice"]
        assert_array_equal(got, np.float32([[2, 2]]), strict=True)


class Errors(InFolder):
    def test_a_missing_file_is_not_found_and_a_bad_one_is_a_bad_value(self):
        missing, bad = self.folder / "missing", self.folder / os.fsdecode(b"bad\xff.onnx")
        bad.write_text("not a model")
        graph = fitting()
        for path, error in (missing, FileNotFoundError), (bad, ValueError):
            self.assertRaises(error, plait.Session, path)
            self.assertRaises(error, plait.InferenceSession, path)
            self.assertRaises(error, plait.Session, graph, weights=path)
            self.assertRaises(error, plait.Session, graph, checkpoint=path)
        self.assertRaises(FileNotFoundError, plait.Session(graph).save, missing / "ck")

    def test_bad_options_are_named(self):
        for name, value in [("quantize", "int3"), ("threads", -1), ("dims", {"dims": 1})]:
            self.assertRaisesRegex(ValueError, name, doubling, **{name: value})
        self.assertRaisesRegex(ValueError, "9 as given", doubling().run, {"x": X}, dims={"n": 9})
        self.assertRaisesRegex(ValueError, "tpu", doubling, devices="tpu")
        self.assertRaisesRegex(ValueError, "timeout", doubling().run, {"x": X}, timeout=-1)

    def test_a_limit_names_its_argument(self):
        with self.assertRaisesRegex(plait.LimitError, r"\(max_memory=\)"):
            doubling(max_memory=1e3).run({"x": np.zeros((1000, 2))})

    def test_a_failed_run_is_still_traced(self):
        trace = self.folder / "trace.json"
        graph = plait.Graph()
        graph.output("y", plait.log(graph.input("x", "f32", [1])))
        with self.assertRaisesRegex(FloatingPointError, "log"):
            plait.Session(graph).run({"x": [-1]}, stop_at_nan=True, trace=trace)
        self.assertTrue(json.loads(trace.read_text())["traceEvents"])

    def test_messages_go_to_logging(self):
        with self.assertLogs("plait", "DEBUG") as logs:
            doubling().run({"x": X})
        self.assertIn("{n=3}", logs.output[-1])


class Options(InFolder):
    def test_training_resumes_from_a_checkpoint(self):
        session, inputs = plait.Session(fitting()), {"target": [4, 8]}
        self.assertEqual(session.run(inputs)["loss"], 80)
        self.assertEqual(session.without_updates().run(inputs)["loss"], 20)
        self.assertRaises(FloatingPointError, session.run, {"target": [np.nan, 0]})
        session.save(self.folder / "ck", metadata={"epoch": 3})
        session.save(self.folder / "weights", weights_only=True)
        self.assertEqual(list(load_file(self.folder / "weights")), ["w"])
        resumed = plait.Session(fitting(), checkpoint=self.folder / "ck")
        resumed.run(inputs)
        # The gradients are -2 and -1 times the target, so the second step is as long as the first.
        assert_array_equal(resumed.params()["w"], [4, 8])

    def test_params_come_from_weights_or_from_a_function(self):
        graph = plait.Graph()
        graph.output("y", graph.param("a", "f32", [2]) + graph.param("b", "f32", [2]))
        save_file({"a": X[1]}, self.folder / "a")
        options = {"weights": self.folder / "a"}
        session = plait.Session(graph, missing_param=lambda p: np.ones(p.shape), **options)
        assert_array_equal(session.run()["y"], X[1] + 1)
        with self.assertRaises(KeyError):
            plait.Session(graph, missing_param=lambda p: {}[p.name], **options)

    def test_weights_that_lack_a_param_say_so(self):
        graph = fitting()
        graph.output("b", graph.param("b", "f32", [2], value=0))
        save_file({"w": X[1], "bias": X[2]}, self.folder / "w")
        with self.assertWarnsRegex(UserWarning, "keep their values: b$"):
            plait.Session(graph, weights=self.folder / "w")

    def test_a_mesh_is_used_without_further_options(self):
        def pieces(**options):
            return doubling(**options).plan({"n": 4}).report["inputs"]["x"]["pieces"]

        self.assertEqual(pieces(mesh={"dp": 2}), [[2, 2]] * 2)
        self.assertEqual(pieces(mesh={"dp": 2}, auto_shard=False), [[4, 2]] * 2)
        columns = {"?": {"dp": plait.Shard(1)}}
        self.assertEqual(pieces(mesh={"dp": 2}, placements=columns), [[4, 1]] * 2)
        self.assertRaisesRegex(ValueError, r"w\*", doubling, placements={"w*": {}})

    def test_each_state_keeps_its_own_rows(self):
        graph = plait.Graph()
        cache = graph.state("cache", "f32", ["capacity"])
        rows, length = graph.input("rows", "f32", ["n"]), graph.input("length", "i64", [])
        graph.output("all", plait.append(cache, rows, length))
        session = plait.Session(graph)
        first, second = session.new_state({"capacity": 3}), session.new_state({"capacity": 2})
        session.run({"rows": [1, 2], "length": 0}, state=first)
        for state, want in (first, [1, 5, 0]), (second, [0, 5]):
            assert_array_equal(session.run({"rows": [5], "length": 1}, state=state)["all"], want)


class Generation(unittest.TestCase):
    def setUp(self):
        # The next token is the sum of all the tokens so far, modulo 7.
        graph = plait.Graph()
        ids, past = graph.input("input_ids", "i64", [1, "n"]), graph.input("past_length", "i64", [])
        seen = plait.append(graph.state("seen", "i64", ["capacity"]), ids[0], past)
        filled = plait.arange(graph, "capacity") < past + ids.shape[1]
        total = plait.sum(plait.where(filled, seen, 0).astype("f32")).astype("i64")
        graph.output("logits", plait.constant(graph, np.tile(np.eye(7), (20, 1)))[total][None])
        self.session = plait.Session(graph)
        self.chat = plait.Generator(self.session, capacity=12, chunk=2)

    def test_conversations_on_one_batcher_get_their_own_tokens(self):
        batcher = plait.Batcher(self.session)

        def talk(first):
            return list(plait.Generator(batcher, capacity=12).generate([first], 6))

        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(talk, range(1, 7)))
        self.assertEqual(answers, [[n * 2**i % 7 for i in range(6)] for n in range(1, 7)])

    def test_caches_leave_half_of_the_budget_to_the_runs_that_use_them(self):
        batcher = plait.Batcher(self.session, budget=plait.MemoryBudget(1e6))
        # The cache of one takes 80,000 bytes. The step that makes it takes more, but only briefly.
        chats = [plait.Generator(batcher, capacity=10_000) for _ in range(7)]
        for chat in chats[:6]:
            self.assertEqual(list(chat.generate([1], 1, timeout=60)), [1])
        self.assertRaises(TimeoutError, list, chats[6].generate([1], 1, timeout=0.05))
        self.assertEqual(list(chats[0].generate([], 1, timeout=60)), [2])
        del chats[0]
        self.assertEqual(list(chats[-1].generate([3], 1, timeout=60)), [3])

    def test_tokens_stream_until_a_stop_token_and_the_conversation_goes_on(self):
        stream = self.chat.generate(np.array([[1, 0, 2]]), 9, stop_tokens=np.array([5]))
        self.assertEqual((next(stream), self.chat.tokens), (3, [1, 0, 2, 3]))
        assert_array_equal(self.chat.logits, np.eye(7)[3])
        self.assertEqual(list(stream), [6, 5])
        self.chat.truncate(4)
        self.assertEqual(list(self.chat.generate([2], 2)), [1, 2])

    def test_a_prompt_that_gets_no_token_is_taken_back(self):
        self.chat.append([1])
        stop = plait.Stop()
        stop.set()
        with self.assertRaises(plait.Cancelled):
            next(self.chat.generate([2], 1, stop=stop))
        self.assertRaises(plait.LimitError, list, self.chat.generate([0] * 20, 1))
        self.assertRaises(ValueError, self.chat.generate, [0.5], 1)
        self.assertEqual(self.chat.tokens, [1])

    def test_a_failure_keeps_the_tokens_that_came_before_it(self):
        stream = self.chat.generate([1], 9, stop=(stop := plait.Stop()))
        next(stream)
        self.chat.append([3])
        next(stream)
        stop.set()
        self.assertRaises(plait.Cancelled, next, stream)
        self.assertEqual(self.chat.tokens, [1, 1, 3, 5])


class Batching(unittest.TestCase):
    def test_each_request_gets_its_own_answer_or_its_own_error(self):
        batcher, x = plait.Batcher(doubling(threads=plait.SharedThreads(2))), X.copy()
        requests = []
        for _ in range(50):
            requests.append(batcher.submit({"x": x}))
            x += 1  # The request has its own copy.
        bad = batcher.submit({"x": [1, 2, 3]})
        for i, request in enumerate(requests):
            self.assertEqual(list(request.result()), ["twice", "same"])
            assert_array_equal(request.result()["twice"], 2 * (X + i), strict=True)
        self.assertRaisesRegex(ValueError, r"x \(input\)", bad.result)
        self.assertRaisesRegex(ValueError, 'no input "y"', batcher.run, {"x": X, "y": X})
        self.assertEqual((batcher.stats().requests, batcher.stats().failures), (51, 1))

    def test_answers_that_the_caller_keeps_do_not_use_up_the_budget(self):
        batcher = plait.Batcher(doubling(), budget=plait.MemoryBudget(1e6))
        self.assertRaises(plait.LimitError, batcher.run, {"x": np.zeros((2**18, 2))})
        requests = [batcher.submit({"x": np.ones((5000, 2))}, timeout=60) for _ in range(60)]
        self.assertEqual([each.result()["twice"].sum() for each in requests], [20000] * 60)

    def test_a_request_ends_when_it_is_cancelled_overdue_interrupted_or_dropped(self):
        batcher = plait.Batcher(endless())
        request = batcher.submit({})
        self.assertFalse(request.done())
        request.cancel()
        self.assertRaises(plait.Cancelled, request.result)
        self.assertRaises(TimeoutError, batcher.run, {}, timeout=0.01)
        self.addCleanup(
            signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
        )
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        self.assertRaises(KeyboardInterrupt, batcher.run, {})
        batcher.submit({})
        del batcher, request  # This would wait for hours if the last request were still running.


class Threads(unittest.TestCase):
    def test_eight_threads_share_a_session(self):
        graph, w = plait.Graph({"dp": 2}), np.random.default_rng(0).normal(size=(64, 64))
        x = graph.input("x", "f32", ["n", 64], placement={"dp": plait.Shard(0)})
        graph.output("y", plait.tanh(x @ w))
        session = plait.Session(graph)

        def client(seed):
            random = np.random.default_rng(seed)
            for _ in range(200):
                x = random.normal(size=(random.integers(20), 64))
                assert_allclose(session.run({"x": x})["y"], np.tanh(x @ w), atol=1e-4)

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            list(pool.map(client, range(8)))

    def test_another_thread_can_stop_a_run_but_not_enter_it(self):
        run, stop = endless().bind({}, {"loss": np.zeros((), np.float32)}), plait.Stop()
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            both = [pool.submit(run.run, stop=stop) for _ in range(2)]
            refused = next(concurrent.futures.as_completed(both))
            stop.set()
        self.assertIn("in use", str(refused.exception()))
        both.remove(refused)
        self.assertIsInstance(both[0].exception(), plait.Cancelled)
        self.assertRaises(TimeoutError, run.run, timeout=0.01)

    def test_ctrl_c_stops_a_run_and_a_handler_that_returns_does_not(self):
        self.addCleanup(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        for session in endless(), endless(mesh=3, threads=3):
            signals = []

            def second_interrupts(*_, signals=signals):
                signals.append(signal.SIGINT)
                if len(signals) == 2:
                    raise KeyboardInterrupt
                threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()

            signal.signal(signal.SIGINT, second_interrupts)
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            self.assertRaises(KeyboardInterrupt, session.run)

    def test_a_program_may_exit_while_daemon_threads_run(self):
        program = """if True:
            import threading, time
            from python_session_test import X, doubling
            session = doubling()
            def work():
                while True: session.run({"x": X})
            for _ in range(4): threading.Thread(target=work, daemon=True).start()
            time.sleep(0.1)"""
        here = Path(__file__).parent
        done = subprocess.run([sys.executable, "-c", program], cwd=here, capture_output=True)
        self.assertEqual((done.returncode, done.stderr), (0, b""))

    def test_a_hundred_thousand_calls_leak_nothing(self):
        session, y = doubling(), np.zeros_like(X)

        def call(times):
            for _ in range(times // 4):
                session.run({"x": X})
                session.run({"x": [[1, 2]]}, ["same"], timeout=60)
                session.run({"x": X}, out={"twice": y})
                try:  # noqa: SIM105
                    session.run({"x": X[0]})
                except ValueError:
                    pass

        call(2000)
        references, resident = [sys.getrefcount(array) for array in (X, y)], resident_bytes()
        objects = live_objects()
        call(100_000)
        self.assertEqual([sys.getrefcount(array) for array in (X, y)], references)
        self.assertLess(live_objects() - objects, 100)
        # The smallest block of malloc's, lost by one kind of call, would come to 800 KB.
        self.assertLess(resident_bytes() - resident, 400_000)
