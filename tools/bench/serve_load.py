"""Puts `plait serve` under load, checks every answer, and watches its memory.

usage: serve_load.py PLAIT [REQUESTS]
"""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

CLIENTS = 16
MALFORMED_EVERY, ABANDONED_EVERY = 20, 50
# These make more shapes than a session keeps plans for, so planning never stops.
MOST_BATCH, MOST_SEQ = 8, 40
WORDS, WIDTH = 1000, 64
MOST_GROWTH = 0.05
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
    "outputs": ["pooled"],
}


def encode(number: int, ids: NDArray[np.int64], binary: bool, fault: int | None) -> bytes:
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
    request = {"id": str(number), "inputs": [tensor], "parameters": {"binary_data_output": binary}}
    text = json.dumps(request).encode()[: -9 if fault == 4 else None]
    body = text + ids.tobytes() if binary else text
    head = (
        "POST /v2/models/load/infer HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Length: {len(body)}\r\nInference-Header-Content-Length: {len(text)}\r\n\r\n"
    )
    return head.encode() + body


async def read_response(reader: asyncio.StreamReader) -> tuple[int, bytes, bytes]:
    """Returns the response's status, its JSON, and the bytes after that."""
    status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    body = await reader.readexactly(int(headers["Content-Length"]))
    length = int(headers.get("Inference-Header-Content-Length", len(body)))
    return int(status.split()[1]), body[:length], body[length:]


def is_right(number: int, ids: NDArray[np.int64], text: bytes, tail: bytes) -> bool:
    answer = json.loads(text)
    (output,) = answer["outputs"]
    got = np.frombuffer(tail, np.float32) if tail else np.array(output["data"])
    want = BY_WORD[ids].mean(axis=1)
    if answer["id"] != str(number) or tuple(output["shape"]) != want.shape:
        return False
    return bool(np.abs(got - want.ravel()).max() <= 1e-5)


class Load:
    def __init__(self, pid: int, port: int, requests: int) -> None:
        self.pid, self.port, self.requests = pid, port, requests
        self.outcomes: Counter[str] = Counter()
        self.latencies: list[float] = []
        # This is sampled in MiB at each hundredth of the requests, from the first tenth on.
        self.resident: list[float] = []

    async def run(self) -> None:
        numbers = iter(range(1, self.requests + 1))
        await asyncio.gather(*(self.client(numbers) for _ in range(CLIENTS)))

    async def client(self, numbers: Iterator[int]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        for number in numbers:
            if number >= self.requests // 10 and number % (self.requests // 100) == 0:
                status = Path(f"/proc/{self.pid}/status").read_text()
                self.resident.append(int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1024)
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
            return "refused" if status == 400 and json.loads(text)["error"] else "wrong"
        self.latencies.append(time.perf_counter() - start)
        return "right" if status == 200 and is_right(number, ids, text, tail) else "wrong"


def main(plait: str, requests: str = "100000") -> int:
    if not requests.isdecimal() or int(requests) < 100:
        sys.exit(f"expected at least 100 requests, not {requests}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "load.json").write_text(json.dumps(GRAPH))
        command = [plait, "serve", f"{folder}/load.json", "--devices", "cpu", "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr
                print(server.stderr.readline(), end="")
                load = Load(server.pid, int(server.stderr.readline().split(":")[-1]), int(requests))
                start = time.perf_counter()
                asyncio.run(load.run())
                seconds = time.perf_counter() - start
            finally:
                server.terminate()
            print(server.stderr.read(), end="")

    p50, p99 = np.percentile(load.latencies, [50, 99]) * 1e3
    first, last, most = load.resident[0], load.resident[-1], max(load.resident)
    for outcome in ["right", "refused", "abandoned", "wrong"]:
        print(f"{outcome:<12}{load.outcomes[outcome]}")
    print(f"throughput  {load.requests / seconds:.0f} requests a second")
    print(f"latency     p50 {p50:.1f} ms, p99 {p99:.1f} ms")
    print(f"resident    {first:.1f} MiB after a tenth, {last:.1f} at the end, {most:.1f} at most")
    print(f"growth      {most / first - 1:.1%} (target: {MOST_GROWTH:.0%})")
    print(f"exit status {server.returncode}")
    sound = load.outcomes["wrong"] == 0 and server.returncode == 0
    return 0 if sound and most <= first * (1 + MOST_GROWTH) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 3 else __doc__)
