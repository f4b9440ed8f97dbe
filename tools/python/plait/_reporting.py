"""Gives the library's statuses and messages to Python. The extension calls these functions."""

import concurrent.futures
import errno
import logging
import os
import threading


class LimitError(ValueError, MemoryError):
    """The request passes one of Plait's limits, such as `max_memory`, so a retry cannot succeed."""


EXCEPTIONS: dict[str, type[Exception]] = {
    "ABORTED": FloatingPointError,
    "CANCELLED": concurrent.futures.CancelledError,
    "DATA_LOSS": OSError,
    "DEADLINE_EXCEEDED": TimeoutError,
    "INVALID_ARGUMENT": ValueError,
    "RESOURCE_EXHAUSTED": LimitError,
    "UNIMPLEMENTED": NotImplementedError,
}
# The library's messages name a setting as C++ spells it.
SETTINGS = {
    "(CudaOptions::*_sm_margin)": "(sm_margins=)",
    "(Graph::SetMeshAxis)": "(mesh=)",
    "(Graph::SetWeights)": "(weights=)",
    "(Quantize)": "(Graph.quantized)",
    "(SessionOptions::dims)": "(dims=)",
    "(SessionOptions::max_memory)": "(max_memory=)",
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


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
