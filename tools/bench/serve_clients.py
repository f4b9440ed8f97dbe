"""What the server's benchmarks share: starting it, and writing and reading its messages."""

import asyncio
import contextlib
import json
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

JSON_LENGTH = "Inference-Header-Content-Length"


@dataclass
class Server:
    process: subprocess.Popen[str]
    port: int

    def memory(self, field: str) -> float:
        """Returns a field of the process's status, such as VmRSS, in MiB."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


@contextlib.contextmanager
def serving(plait: str, *arguments: str) -> Iterator[Server]:
    command = [plait, "serve", *arguments, "--devices", "cpu", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            said = ""
            while "http://" not in said and (line := process.stderr.readline()):
                said += line
            if "http://" not in said:
                raise SystemExit(said)
            yield Server(process, int(said.rpartition(":")[2]))
        finally:
            process.terminate()
        print(process.stderr.read(), end="")


def post(model: str, request: dict[str, Any] | bytes, tail: bytes = b"") -> bytes:
    """Returns an HTTP request for inference, with binary tensors in its `tail`."""
    text = request if isinstance(request, bytes) else json.dumps(request).encode()
    head = (
        f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Length: {len(text) + len(tail)}\r\n{JSON_LENGTH}: {len(text)}\r\n\r\n"
    )
    return head.encode() + text + tail


def parse_head(head: bytes) -> tuple[int, int, int]:
    """Returns a response's status, the length of its body, and that of the JSON in it."""
    status, *lines = head.decode().strip().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    length = int(headers["Content-Length"])
    return int(status.split()[1]), length, int(headers.get(JSON_LENGTH, length))


async def read_response(reader: asyncio.StreamReader, pause: float = 0) -> tuple[int, bytes, bytes]:
    """Returns the status, the JSON, and the bytes after that. It pauses after each 64 KiB."""
    status, length, json_length = parse_head(await reader.readuntil(b"\r\n\r\n"))
    pieces = []
    for begin in range(0, length, 1 << 16):
        pieces.append(await reader.readexactly(min(length - begin, 1 << 16)))
        if pause:
            await asyncio.sleep(pause)
    body = b"".join(pieces)
    return status, body[:json_length], body[json_length:]
