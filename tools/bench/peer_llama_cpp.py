"""llama.cpp's side of the cases that generate text. PLAIT_LLAMA_CPP names its folder."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

FOLDER = Path(os.environ["PLAIT_LLAMA_CPP"])
os.environ["LLAMA_CPP_LIB_PATH"] = str(FOLDER / "build/bin")
sys.path.append(str(FOLDER))
import llama_cpp as llama  # noqa: E402

THREADS = 2
CAPACITY = 512
QUIET = llama.llama_log_callback(lambda level, text, data: None)
llama.llama_log_set(QUIET, None)
llama.llama_backend_init()


def converted(source: str, kind: str) -> Path:
    """Returns a model of transformers as llama.cpp's own tools quantise it, such as to Q4_0."""
    path = FOLDER / f"{Path(source).name}-{kind}.gguf"
    if not path.exists():
        exact, unfinished = FOLDER / "exact.gguf", FOLDER / "unfinished.gguf"
        converter = FOLDER / "vendor/llama.cpp/convert_hf_to_gguf.py"
        command = [sys.executable, str(converter), source, "--outtype=f32", f"--outfile={exact}"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        options = llama.llama_model_quantize_default_params()
        options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
        assert llama.llama_model_quantize(bytes(exact), bytes(unfinished), options) == 0
        exact.unlink()
        unfinished.rename(path)
    return path


class Context:
    def __init__(self, path: Path, flash_attention: bool) -> None:
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_ctx = CAPACITY
        options.n_threads = options.n_threads_batch = THREADS
        options.flash_attn_type = int(flash_attention)
        self.context = llama.llama_init_from_model(model, options)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def next_logits(self, tokens: list[int]) -> np.ndarray:
        """The result is valid until the next call."""
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        assert llama.llama_decode(self.context, llama.llama_batch_get_one(ids, len(ids))) == 0
        logits = llama.llama_get_logits_ith(self.context, -1)
        return np.ctypeslib.as_array(logits, (self.vocabulary,))

    def generate(self, tokens: list[int], count: int) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        for _ in range(count):
            tokens = [int(self.next_logits(tokens).argmax())]


def load(work: str, trial: Path, model: Callable[[str], str]) -> list[Callable[[], object]]:
    """It continues the trial's prompt by as many tokens as Plait did."""
    tensors = load_file(trial)
    prompt, count = tensors["input_ids"].ravel().tolist(), tensors["tokens"].size
    path = converted(model("smollm2"), work)
    return [partial(Context(path, flash).generate, prompt, count) for flash in (False, True)]
