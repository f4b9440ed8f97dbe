"""Fetches MiniLM's weights, links them beside graph.json, and tokenises sentences for it.

usage: prepare.py INPUTS.safetensors SENTENCE...
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def fetch_weights() -> Path:
    return Path(hf_hub_download(MODEL, "model.safetensors"))


def tokenise(sentences: list[str], longest: int = 256) -> dict[str, np.ndarray]:
    """Returns the graph's inputs, padded to the longest sentence."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(longest)
    encoded = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([e.ids for e in encoded], np.int64),
        "attention_mask": np.array([e.attention_mask for e in encoded], np.int64),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("inputs", help="the file to write")
    parser.add_argument("sentences", nargs="+")
    args = parser.parse_args()
    link = Path(__file__).with_name("model.safetensors")
    if not link.exists():
        link.unlink(missing_ok=True)
        link.symlink_to(fetch_weights())
    save_file(tokenise(args.sentences), args.inputs)


if __name__ == "__main__":
    main()
