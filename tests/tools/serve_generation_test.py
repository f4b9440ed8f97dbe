"""The tokens that the server generates, whole and as events."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from serve_support import ECHO, INFER, Served, encode, raw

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


def logits_after(tokens):
    keys = EMBEDDING[tokens]
    weights = np.exp(0.2 * keys @ keys[-1])
    return HEAD @ (weights @ keys / weights.sum())


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens[len(prompt) :]


class Generation(Served):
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

    def test_the_capacity_of_an_exports_cache_can_be_fixed(self):
        self.serve(EXPORT, "--dim", "capacity=8")
        answer = self.json(self.GENERATE, *encode({"input_ids": [1, 2], "max_tokens": 3}))
        self.assertEqual(answer["output_ids"], continuation([1, 2], 3))
        self.json(self.GENERATE, *encode({"input_ids": [1] * 9}), status=400)

    def test_a_cache_grows_with_the_tokens_and_not_with_max_tokens(self):
        self.serve(EXPORT, "--max-memory", "16MiB")
        stop = continuation([1, 2], 1)
        request = {"input_ids": [1, 2], "max_tokens": 1 << 20, "stop_tokens": stop}
        self.assertEqual(self.json(self.GENERATE, *encode(request))["output_ids"], stop)
        request = encode({"input_ids": [1], "max_tokens": 520, "temperature": 5})
        grown = self.json(self.GENERATE, *request)
        self.serve(EXPORT, "--dim", "capacity=520")
        self.assertEqual(grown, self.json(self.GENERATE, *request))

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
            ("18446744073709551615", {"input_ids": [2**64 - 1]}),
            ("18446744073709551615", {"input_ids": [1], "max_tokens": 2**64 - 1}),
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
