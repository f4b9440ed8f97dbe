"""Gives the library's statuses and messages to Python. The extension calls these functions."""

import errno
import logging
import os


class Cancelled(RuntimeError):
    """A run was stopped. Asyncio would take a `CancelledError` for the end of the caller's task."""


class LimitError(ValueError, MemoryError):
    """The request passes one of Plait's limits, such as `max_memory`, so a retry cannot succeed."""


EXCEPTIONS: dict[str, type[Exception]] = {
    "ABORTED": FloatingPointError,
    "CANCELLED": Cancelled,
    "DATA_LOSS": OSError,
    "DEADLINE_EXCEEDED": TimeoutError,
    "INVALID_ARGUMENT": ValueError,
    "RESOURCE_EXHAUSTED": LimitError,
    "UNIMPLEMENTED": NotImplementedError,
}
# The library's messages name a setting as C++ spells it.
SETTINGS = {
    "(BatcherOptions::budget)": "(budget=)",
    "(CudaOptions::*_sm_margin)": "(sm_margins=)",
    "(Graph::SetMeshAxis)": "(mesh=)",
    "(Graph::SetWeights)": "(weights=)",
    "(Quantize)": "(Graph.quantized)",
    "(SessionOptions::dims)": "(dims=)",
    "(SessionOptions::max_memory)": "(max_memory=)",
    "call ConvertForGeneration before Compile": "give the session for_generation=True",
}
FILE_ERRORS = [errno.ENOENT, errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EIO]


def _text(message: bytes) -> str:
    text = message.decode(errors="backslashreplace")
    for setting, argument in SETTINGS.items():
        text = text.replace(setting, argument)
    return text


def exception_for(code: str, message: bytes, out_of_memory: bool) -> Exception:
    text = _text(message)
    # A status has only its code and its message, since nothing else reaches other processes.
    for number in FILE_ERRORS:
        if text.endswith(f": {os.strerror(number)}"):
            return OSError(number, text)
    return (MemoryError if out_of_memory else EXCEPTIONS.get(code, RuntimeError))(text)


def log(is_warning: bool, message: bytes) -> None:
    logging.getLogger("plait").log(logging.WARNING if is_warning else logging.DEBUG, _text(message))
