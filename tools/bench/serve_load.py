"""Puts `plait serve` under load, checks every answer, and watches its memory.

usage: serve_load.py PLAIT [REQUESTS]
"""

import asyncio
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from serve_clients import Server, post, read_response, serving

CLIENTS = 16
MALFORMED_EVERY, ABANDONED_EVERY = 20, 50
# These make more shapes than a session keeps plans for, so planning never stops.
MOST_BATCH, MOST_SEQ = 8, 40
WORDS, WIDTH = 1000, 64
MEMORY_MIB = 128
# The words of a request of this shape make an answer of 16 MiB.
LARGE = (1024, 64)
RANDOM = np.random.default_rng(0)
TABLE = RANDOM.standard_normal((WORDS, WIDTH)).round(3)
WEIGHT = (RANDOM.standard_normal((WIDTH, WIDTH)) / 8).round(3)
BY_WORD = np.tanh(TABLE @ WEIGHT)
GRAPH = {
    "plait": 1,
    "mesh": [{"name": "dp", "size": 2}],
    "inputs": [
        {"name": "ids", "dtype": "i64", "shape": ["b", "s"], "placement": {"dp": {"shard": 0}}}
    ],
    "params": [
        {"name": name, "dtype": "f32", "shape": value.shape, "value": value.tolist()}
        for name, value in [("table", TABLE), ("weight", WEIGHT)]
    ],
    "nodes": [
        {"op": "gather", "in": ["table", "ids"], "out": ["words"]},
        {"op": "matmul", "in": ["words", "weight"], "out": ["mixed"]},
        {"op": "tanh", "in": ["mixed"], "out": ["hidden"]},
        {"op": "mean", "in": ["hidden"], "out": ["pooled"], "axes": [1]},
    ],
    "outputs": ["pooled", "hidden"],
}
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def encode(
    number: int,
    ids: NDArray[np.int64],
    binary: bool,
    fault: int | None = None,
    output: str = "pooled",
) -> bytes:
    """Returns an HTTP request. Each `fault` below 5 is caught at another stage."""
    tensor: dict[str, Any] = {"name": "ids", "datatype": "INT64", "shape": list(ids.shape)}
    if fault == 0:
        tensor["name"] = "other"
    elif fault == 1:
        tensor["shape"][0] += 1
    elif fault == 2:
        tensor["shape"].append(1)
    elif fault == 3:
        ids = ids + WORDS
    if binary:
        tensor["parameters"] = {"binary_data_size": ids.nbytes}
    else:
        tensor["data"] = ids.ravel().tolist()
    request = {
        "id": str(number),
        "inputs": [tensor],
        "outputs": [{"name": output}],
        "parameters": {"binary_data_output": binary},
    }
    text = json.dumps(request).encode()[: -9 if fault == 4 else None]
    return post("load", text, ids.tobytes() if binary else b"")


def is_right(number: int, ids: NDArray[np.int64], status: int, text: bytes, tail: bytes) -> bool:
    if status != 200:
        return False
    answer = json.loads(text)
    (output,) = answer["outputs"]
    got = np.frombuffer(tail, np.float32) if tail else np.array(output["data"])
    want = BY_WORD[ids] if output["name"] == "hidden" else BY_WORD[ids].mean(axis=1)
    if answer["id"] != str(number) or tuple(output["shape"]) != want.shape:
        return False
    return bool(np.abs(got - want.ravel()).max() <= 1e-5)


async def read_slowly(streams: Streams) -> str:
    """Takes about 13 s over its answer, which is longer than the server lets a client be silent."""
    ids = RANDOM.integers(WORDS, size=LARGE)
    streams[1].write(encode(0, ids, binary=True, output="hidden"))
    answer = await read_response(streams[0], pause=0.05)
    return "slow reader, right" if is_right(0, ids, *answer) else "wrong"


async def write_slowly(streams: Streams) -> str:
    """Takes about 13 s over its request."""
    ids = RANDOM.integers(WORDS, size=LARGE)
    request = encode(0, ids, binary=True)
    for begin in range(0, len(request), 2048):
        streams[1].write(request[begin : begin + 2048])
        await asyncio.sleep(0.05)
    return "slow writer, right" if is_right(0, ids, *await read_response(streams[0])) else "wrong"


async def never_read(streams: Streams) -> str:
    streams[1].write(encode(0, RANDOM.integers(WORDS, size=LARGE), binary=True, output="hidden"))
    await asyncio.sleep(5)
    return "never read"


async def send_too_much(streams: Streams) -> str:
    """Sends a body that is too large, or else a request whose answer would be."""
    await asyncio.sleep(1)
    if RANDOM.random() < 0.5:
        request, want = post("load", {}, bytes(65 << 20)), 413
    else:
        request, want = encode(0, np.zeros((8192, 64), np.int64), True, output="hidden"), 400
    streams[1].write(request)
    status, text, _ = await read_response(streams[0])
    return "oversized, refused" if status == want and b"(--max-" in text else "wrong"


NUISANCES = [read_slowly] * 2 + [write_slowly] * 4 + [never_read] * 6 + [send_too_much]


class Load:
    def __init__(self, server: Server, requests: int) -> None:
        self.port, self.requests = server.port, requests
        self.outcomes: Counter[str] = Counter()
        self.latencies: list[float] = []
        self.seconds = 0.0

    async def run(self) -> None:
        others = asyncio.gather(*map(self.repeat, NUISANCES))
        numbers = iter(range(1, self.requests + 1))
        start = time.perf_counter()
        await asyncio.gather(*(self.client(numbers) for _ in range(CLIENTS)))
        self.seconds = time.perf_counter() - start
        await others

    async def repeat(self, nuisance: Callable[[Streams], Awaitable[str]]) -> None:
        while not self.seconds:
            streams = await asyncio.open_connection("127.0.0.1", self.port)
            try:
                outcome = await nuisance(streams)
            except (asyncio.IncompleteReadError, ConnectionError):
                outcome = "cut"
            self.outcomes[outcome] += 1
            streams[1].transport.abort()

    async def client(self, numbers: Iterator[int]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        for number in numbers:
            outcome = await self.send(number, reader, writer)
            self.outcomes[outcome] += 1
            if outcome != "right":
                writer.close()
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.close()

    async def send(
        self, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> str:
        ids = RANDOM.integers(WORDS, size=RANDOM.integers(1, [MOST_BATCH, MOST_SEQ], endpoint=True))
        fault = number // MALFORMED_EVERY % 5 if number % MALFORMED_EVERY == 0 else None
        request = encode(number, ids, RANDOM.random() < 0.5, fault)
        if number % ABANDONED_EVERY == 1:
            writer.write(request[: -5 if RANDOM.random() < 0.5 else None])
            await asyncio.sleep(RANDOM.random() * 0.005)
            return "abandoned"
        start = time.perf_counter()
        writer.write(request)
        status, text, tail = await read_response(reader)
        if fault is not None:
            return "malformed, refused" if status == 400 and json.loads(text)["error"] else "wrong"
        self.latencies.append(time.perf_counter() - start)
        return "right" if is_right(number, ids, status, text, tail) else "wrong"


def main(plait: str, requests: str = "100000") -> int:
    if not requests.isdecimal() or int(requests) < 100:
        sys.exit(f"expected at least 100 requests, not {requests}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "load.json").write_text(json.dumps(GRAPH))
        with serving(plait, f"{folder}/load.json", "--max-memory", f"{MEMORY_MIB}MiB") as server:
            load = Load(server, int(requests))
            asyncio.run(load.run())
            peak = server.memory("VmHWM")

    p50, p99 = np.percentile(load.latencies, [50, 99]) * 1e3
    for outcome in sorted({*load.outcomes, "wrong", "cut"}):
        print(f"{outcome:<20}{load.outcomes[outcome]}")
    print(f"throughput          {load.requests / load.seconds:.0f} requests a second")
    print(f"latency             p50 {p50:.1f} ms, p99 {p99:.1f} ms")
    print(f"resident            {peak:.1f} MiB at most, of {MEMORY_MIB}")
    print(f"exit status         {server.process.returncode}")
    faults = load.outcomes["wrong"] + load.outcomes["cut"]
    return 0 if faults == 0 and server.process.returncode == 0 and peak <= MEMORY_MIB else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 3 else __doc__)
