"""Times MiniLM behind `plait serve` against ONNX Runtime in process.

usage: serve_speed.py PLAIT [MODEL.onnx]
"""

import json
import os
import selectors
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from serve_clients import parse_head, post, serving

CLIENTS, SENTENCES, ROUNDS, MEDIAN_LENGTH = 16, 600, 5, 30
CORES = len(os.sched_getaffinity(0))
RANDOM = np.random.default_rng(0)
Feed = dict[str, NDArray[np.int64]]


def feed_of(batch: int, length: int) -> Feed:
    ids = RANDOM.integers(1000, 30000, (batch, length))
    ones, zeros = np.ones_like(ids), np.zeros_like(ids)
    return {"input_ids": ids, "attention_mask": ones, "token_type_ids": zeros}


def encode(feed: Feed) -> bytes:
    inputs = [
        {
            "name": n,
            "datatype": "INT64",
            "shape": x.shape,
            "parameters": {"binary_data_size": x.nbytes},
        }
        for n, x in feed.items()
    ]
    request = {"inputs": inputs, "parameters": {"binary_data_output": True}}
    return post("minilm", request, b"".join(x.tobytes() for x in feed.values()))


class Client:
    """Requests are encoded beforehand and answers are dropped, so clients take little CPU time."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.buffer = bytearray(1 << 20)

    def receive(self) -> memoryview:
        """Reads an answer. It returns the tensor, if the answer fits in the buffer."""
        view, count = memoryview(self.buffer), 0
        while (start := self.buffer.find(b"\r\n\r\n", 0, count) + 4) < 4:
            count += self.read(view[count:])
        status, length, json_length = parse_head(bytes(view[:start]))
        assert status == 200, bytes(view[:count])
        while count < start + length:
            count += self.read(view[count % len(view) :])
        return view[start + json_length : count]

    def read(self, room: memoryview) -> int:
        count = self.socket.recv_into(room)
        assert count > 0, "the server hung up"
        return count

    def wait_for(self, request: bytes) -> float:
        start = time.perf_counter()
        self.socket.sendall(request)
        self.receive()
        return time.perf_counter() - start


def served_rate(clients: list[Client], requests: list[bytes]) -> float:
    """One thread keeps a request in flight for each client."""
    left = iter(requests)
    start = time.perf_counter()
    with selectors.DefaultSelector() as busy:
        for client in clients:
            client.socket.sendall(next(left))
            busy.register(client.socket, selectors.EVENT_READ, client)
        while busy.get_map():
            for key, _ in busy.select():
                key.data.receive()
                if request := next(left, None):
                    key.data.socket.sendall(request)
                else:
                    busy.unregister(key.fileobj)
    return len(requests) / (time.perf_counter() - start)


def peer_rate(session: Any, feeds: list[Feed]) -> float:
    def run(feed: Feed) -> None:
        session.run(None, feed)

    start = time.perf_counter()
    with ThreadPoolExecutor(CORES) as threads:
        list(threads.map(run, feeds))
    return len(feeds) / (time.perf_counter() - start)


def compare(case: str, ours: Callable[[], float], theirs: Callable[[], float]) -> None:
    """The sides take turns after a first round, and the ratio is the median of the rounds'."""
    rounds = [(ours(), theirs()) for _ in range(ROUNDS + 1)][1:]
    own, other = (statistics.median(side) for side in zip(*rounds, strict=True))
    ratios = sorted(a / b for a, b in rounds)
    spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"{case}: {own:.2f} against {other:.2f}, ratio {spread}", flush=True)


def time_many_clients(port: int, model: str, feeds: list[Feed]) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    peer = onnxruntime.InferenceSession(model, options)
    clients, requests = [Client(port) for _ in range(CLIENTS)], list(map(encode, feeds))
    for client, request in zip(clients, requests, strict=False):
        client.socket.sendall(request)
    for client, feed in zip(clients, feeds, strict=False):
        got = np.frombuffer(client.receive(), np.float32)
        np.testing.assert_allclose(got, peer.run(None, feed)[0].ravel(), atol=1e-4)
    compare(
        f"requests a second, {CLIENTS} clients against ONNX Runtime {onnxruntime.__version__}",
        lambda: served_rate(clients, requests),
        lambda: peer_rate(peer, feeds),
    )


def time_one_client(port: int, model: str, plait: str) -> None:
    client, request = Client(port), encode(feed_of(1, MEDIAN_LENGTH))
    dims = f"batch_size=1,sequence_length={MEDIAN_LENGTH}"
    bench = [
        plait,
        "bench",
        model,
        "--devices",
        "cpu",
        "--random",
        "0",
        "--dim",
        dims,
        "--json",
        "--runs",
        "200",
    ]
    compare(
        f"ms for one client with {MEDIAN_LENGTH} tokens against plait bench",
        lambda: statistics.median(map(client.wait_for, repeat(request, 200))) * 1e3,
        lambda: json.loads(subprocess.check_output(bench, stderr=subprocess.DEVNULL))["median_ms"],
    )


def time_beside_large_batches(port: int, feeds: list[Feed]) -> None:
    """The small requests go on until each of two other clients has had a large batch answered."""
    large, small = encode(feed_of(400, 512)), Client(port)
    requests: Iterable[bytes] = chain.from_iterable(repeat(list(map(encode, feeds))))
    large_times: list[float] = []
    senders = [Client(port) for _ in range(2)]

    def send_large(client: Client) -> None:
        while len(large_times) < 2:
            large_times.append(client.wait_for(large))

    waits = []
    with ThreadPoolExecutor(2) as threads:
        sending = [threads.submit(send_large, client) for client in senders]
        for request in requests:
            if any(future.done() for future in sending):
                break
            waits.append(small.wait_for(request))
            time.sleep(0.05)
        for client in senders:
            client.socket.shutdown(socket.SHUT_RDWR)
    p50, p99 = np.percentile(waits, [50, 99]) * 1e3
    print(
        f"ms for {len(waits)} sentences beside batches of 400×512: p50 {p50:.1f}, p99 {p99:.1f}; "
        f"the batches took {large_times[0]:.0f} and {large_times[1]:.0f} s"
    )


def main(plait: str, model: str = "") -> None:
    model = model or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    lengths = RANDOM.lognormal(np.log(MEDIAN_LENGTH), 0.6, SENTENCES).round().clip(4, 256)
    feeds = [feed_of(1, int(length)) for length in lengths]
    with serving(plait, f"minilm={model}") as server:
        time_many_clients(server.port, model, feeds)
        time_one_client(server.port, model, plait)
        time_beside_large_batches(server.port, feeds)


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
