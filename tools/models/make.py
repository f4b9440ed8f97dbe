"""Makes the exported models that the long checks and the benchmarks use.

make.py FOLDER OPTIMUM GENAI, where the last two are the folders of those exporters' packages.
Each model is FOLDER/NAME/model.onnx, and one that is already there is kept.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "Xenova/all-MiniLM-L6-v2"


def write_smollm2(folder: Path) -> None:
    files = ["*config.json", "tokenizer.json", "model.safetensors"]
    shutil.copytree(snapshot_download(SMOLLM2, allow_patterns=files), folder)


def write_tiny_llama(folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=320,
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=3,
        max_position_embeddings=512,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    # Fresh norms are ones, which would hide a mix-up of them.
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    # The builder of onnxruntime-genai copies a tokenizer, and fails without one.
    words = tokenizers.models.WordLevel({str(n): n for n in range(config.vocab_size)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)


def write_minilm(file: str, folder: Path) -> None:
    folder.mkdir()
    shutil.copy(hf_hub_download(MINILM, f"onnx/{file}"), folder / "model.onnx")
    shutil.copy(hf_hub_download(MINILM, "tokenizer.json"), folder)


def run_python(packages: str, *arguments: object) -> None:
    # ONNX Runtime would otherwise report its use to its makers.
    environment = {**os.environ, "PYTHONPATH": packages, "ORT_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")


def export_with_optimum(packages: str, source: Path, folder: Path) -> None:
    options = ["--task", "text-generation-with-past", "--dtype", "fp32", "--model", source]
    run_python(packages, "-m", "optimum.exporters.onnx", *options, folder)


def export_with_genai(packages: str, source: Path, precision: str, folder: Path) -> None:
    builder = Path(packages, "onnxruntime_genai/models/builder.py")
    options = ["-p", precision, "-e", "cpu", "-c", folder / "cache"]
    run_python(packages, builder, "-i", source, "-o", folder, *options)


def main() -> None:
    root, optimum, genai = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    writers: dict[str, Callable[[Path], None]] = {
        "minilm": partial(write_minilm, "model.onnx"),
        "minilm-int8": partial(write_minilm, "model_quantized.onnx"),
    }
    for name, write in ("tiny", write_tiny_llama), ("smollm2", write_smollm2):
        source = root / name
        writers[name] = write
        writers[f"{name}-optimum"] = partial(export_with_optimum, optimum, source)
        writers[f"{name}-genai"] = partial(export_with_genai, genai, source, "fp32")
        writers[f"{name}-genai-int4"] = partial(export_with_genai, genai, source, "int4")
    root.mkdir(parents=True, exist_ok=True)
    unfinished = root / "unfinished"
    for name, write_model in writers.items():
        if not (root / name).exists():
            print(f"Making {root / name}", file=sys.stderr)
            shutil.rmtree(unfinished, ignore_errors=True)
            write_model(unfinished)
            unfinished.rename(root / name)


if __name__ == "__main__":
    main()
