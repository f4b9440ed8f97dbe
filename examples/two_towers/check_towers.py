"""Checks the tuned towers in ONNX Runtime and in transformers, and draws the run's curve.

usage: check_towers.py FOLDER
"""

import csv
import sys
from pathlib import Path

import make_task
import numpy as np
import onnxruntime
import torch
from safetensors.numpy import load_file
from transformers import AutoModel

Pairs = dict[str, np.ndarray]


def embeddings(pictures: np.ndarray, words: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Pools and normalises as train.json does, and stacks the pictures on the captions."""
    both = np.stack([pictures, (words * pairs["mask"][..., None]).sum(1)])
    unit: np.ndarray = both / np.linalg.norm(both, axis=-1, keepdims=True)
    return unit


def in_onnx_runtime(image: Path, text: Path, pairs: Pairs) -> np.ndarray:
    def run(path: Path, *inputs: np.ndarray) -> np.ndarray:
        session = onnxruntime.InferenceSession(path)
        names = [each.name for each in session.get_inputs()]
        first: np.ndarray = session.run(None, dict(zip(names, inputs, strict=True)))[0]
        return first

    words = run(text, pairs["ids"], pairs["mask"], pairs["types"])
    return embeddings(run(image, pairs["pixels"].astype("f4")), words, pairs)


def load(model: torch.nn.Module, path: Path) -> torch.nn.Module:
    state = {name: torch.from_numpy(x) for name, x in load_file(path).items()}
    # MiniLM's published checkpoint has this buffer, which transformers no longer stores.
    state.pop("embeddings.position_ids", None)
    model.load_state_dict(state, strict=True)
    return model.eval().requires_grad_(False)


def in_transformers(image: torch.nn.Module, text: torch.nn.Module, pairs: Pairs) -> np.ndarray:
    pictures = image(torch.from_numpy(pairs["pixels"]).float()).pooler_output
    words = text(torch.from_numpy(pairs["ids"]), torch.from_numpy(pairs["mask"])).last_hidden_state
    return embeddings(pictures.numpy(force=True), words.numpy(force=True), pairs)


def retrieval(both: np.ndarray) -> float:
    """Returns the share of pictures whose nearest caption is their own."""
    return float(np.mean((both[0] @ both[1].T).argmax(1) == np.arange(both.shape[1])))


def curve(log: Path) -> str:
    with log.open() as file:
        rows = [row for row in csv.DictReader(file) if row["val_retrieval"]]
    last = int(rows[-1]["step"])
    parts = ['<rect width="640" height="270" fill="white"/>']
    parts.append('<text x="8" y="16">held-out pictures that find their caption</text>')
    for share in range(0, 101, 25):
        y = 230 - 2 * share
        parts.append(
            f'<path d="M44 {y}h580" stroke="#ddd"/><text x="8" y="{y + 4}">{share}%</text>'
        )
    points = []
    for row in rows:
        x = 44 + 580 * int(row["step"]) // last
        parts.append(f'<text x="{x}" y="246" text-anchor="middle">{row["step"]}</text>')
        points.append(f"{x},{230 - 200 * float(row['val_retrieval']):.0f}")
    parts.append('<text x="334" y="264" text-anchor="middle">step</text>')
    parts.append(
        f'<polyline fill="none" stroke="#1f77b4" stroke-width="2" points="{" ".join(points)}"/>'
    )
    size = 'width="640" height="270" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    pairs = load_file(folder / "held_out.safetensors")
    before = in_onnx_runtime(folder / "image.onnx", folder / "text.onnx", pairs)
    after = in_onnx_runtime(folder / "tuned-image.onnx", folder / "tuned-text.onnx", pairs)
    image = load(AutoModel.from_pretrained(make_task.IMAGE), folder / "tuned-image.safetensors")
    text = load(AutoModel.from_pretrained(make_task.TEXT), folder / "tuned-text.safetensors")
    difference = np.abs(in_transformers(image, text, pairs) - after).max()
    (folder / "retrieval.svg").write_text(curve(folder / "log.csv"))
    print(f"Among {make_task.HELD_OUT} held-out captions, a picture finds its own")
    print(f"before: {retrieval(before):.1%}\nafter:  {retrieval(after):.1%}")
    print(f"The embeddings of ONNX Runtime and transformers differ by {difference:.1e} at most.")


if __name__ == "__main__":
    main()
