"""Prints how far quantised models are from their f32 originals: accuracy.py SCRATCH"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import peer
import peer_llama_cpp
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

SCRATCH = Path(sys.argv[1])
SENTENCES = Path(__file__).with_name("sentences.txt").read_text().splitlines()
BLOCK = 32
Tensors = dict[str, np.ndarray]


def path_of(model: str) -> str:
    return peer.model(model, SCRATCH)


def tokenizer_of(model: str) -> Tokenizer:
    return Tokenizer.from_file(f"{os.environ['PLAIT_MODELS']}/{model}/tokenizer.json")


def run_plait(model: str, inputs: Tensors, output: str) -> np.ndarray:
    fed, results = SCRATCH / "inputs.safetensors", SCRATCH / "outputs.safetensors"
    save_file(inputs, fed)
    command = [peer.PLAIT, "run", path_of(model), "-i", str(fed), "-o", str(results)]
    result = subprocess.run([*command, "--devices", "cpu"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return np.asarray(load_file(results)[output])


def run_onnxruntime(model: str, inputs: Tensors) -> np.ndarray:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return np.asarray(onnxruntime.InferenceSession(path_of(model)).run(None, inputs)[0])


def print_cosines() -> None:
    tokenizer = tokenizer_of("minilm")
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(SENTENCES)
    ids, mask = np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}

    def embeddings(hidden: np.ndarray) -> np.ndarray:
        sums = (hidden * mask[..., None]).sum(1)
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))

    exact = embeddings(run_onnxruntime("minilm", inputs))
    print("\n| MiniLM | mean cosine to f32 | least cosine |\n|---|---|---|")
    for name, hidden in {
        "Plait, `--quantize int8`": run_plait("minilm:int8", inputs, "last_hidden_state"),
        "Plait, the published file": run_plait("minilm-int8", inputs, "last_hidden_state"),
        "ONNX Runtime, the published file": run_onnxruntime("minilm-int8", inputs),
    }.items():
        cosines = (embeddings(hidden) * exact).sum(1)
        print(f"| {name} | {cosines.mean():.4f} | {cosines.min():.4f} |")


def plainly_rounded(matrix: torch.Tensor, symmetric: bool) -> torch.Tensor:
    """Each block gets 16 levels, which span its range or end at its element of largest size."""
    blocks = matrix.reshape(-1, BLOCK)
    if symmetric:
        step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
        low = -8 * step
    else:
        low = blocks.amin(1, keepdim=True)
        step = (blocks.amax(1, keepdim=True) - low) / 15
    levels = ((blocks - low) / step).nan_to_num().round().clamp(0, 15)
    return (low + levels * step).reshape(matrix.shape)


def logits_of_transformers(ids: np.ndarray, symmetric: bool | None = None) -> np.ndarray:
    model = transformers.LlamaForCausalLM.from_pretrained(path_of("smollm2"), dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            if symmetric is not None and weight.ndim == 2:
                weight.copy_(plainly_rounded(weight, symmetric))
        return np.asarray(model(torch.from_numpy(ids)).logits)


def logits_of_plait(model: str, ids: np.ndarray) -> np.ndarray:
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    if "optimum" in model:
        inputs["position_ids"] = np.arange(ids.size)[None]
    for name in (f"past_key_values.{n}.{part}" for n in range(30) for part in ["key", "value"]):
        inputs[name] = np.zeros((1, 3, 0, 64), "f4")
    return run_plait(model, inputs, "logits")


def logits_of_llama_cpp(kind: str, ids: np.ndarray) -> np.ndarray:
    context = peer_llama_cpp.Context(peer_llama_cpp.converted(path_of("smollm2"), kind), True)
    return np.array([[context.next_logits([token]).copy() for token in ids[0].tolist()]])


def print_divergences() -> None:
    ids = np.array([tokenizer_of("smollm2").encode(" ".join(SENTENCES)).ids])
    exact = torch.from_numpy(logits_of_transformers(ids)).log_softmax(-1)
    print(f"\n| SmolLM2, on {ids.size} tokens | mean KL divergence from f32 | same top token |")
    print("|---|---|---|")
    for name, logits in {
        "Plait, `--quantize int8`": logits_of_plait("smollm2-optimum:int8", ids),
        "llama.cpp, Q8_0": logits_of_llama_cpp("Q8_0", ids),
        "Plait, `--quantize int4`": logits_of_plait("smollm2-optimum:int4", ids),
        "plain rounding to 4 bits, symmetric": logits_of_transformers(ids, symmetric=True),
        "plain rounding to 4 bits, by range": logits_of_transformers(ids, symmetric=False),
        "Plait, genai's int4 file": logits_of_plait("smollm2-genai-int4", ids),
        "llama.cpp, Q4_0": logits_of_llama_cpp("Q4_0", ids),
    }.items():
        rounded = torch.from_numpy(logits).log_softmax(-1)
        divergence = (exact.exp() * (exact - rounded)).sum(-1).mean()
        same = (exact.argmax(-1) == rounded.argmax(-1)).float().mean()
        print(f"| {name} | {divergence:.4f} | {same:.1%} |")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    print_cosines()
    print_divergences()
