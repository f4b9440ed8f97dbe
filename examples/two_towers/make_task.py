"""Fills a folder with the two towers, their checkpoints, train.json, and pictures with captions.

usage: make_task.py FOLDER
"""

import itertools
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file
from transformers import AutoModel, AutoTokenizer

IMAGE, TEXT = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"
PUBLISHED = {
    "image.safetensors": (IMAGE, "model.safetensors"),
    "text.safetensors": (TEXT, "model.safetensors"),
    "text.onnx": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
}
SIDE, HELD_OUT, TRAINED = 56, 256, 3840

SIZES = {"small": 8, "large": 13}
COLOURS = {
    "red": (0.9, 0.1, 0.1),
    "green": (0.1, 0.7, 0.1),
    "blue": (0.1, 0.2, 0.9),
    "yellow": (0.95, 0.9, 0.1),
    "orange": (1.0, 0.55, 0.0),
    "purple": (0.55, 0.1, 0.7),
    "pink": (1.0, 0.6, 0.8),
    "brown": (0.45, 0.25, 0.1),
}
SHAPES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "circle": lambda x, y: np.hypot(x, y) < 1,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.8) < 0.2,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) < 0.85,
    "diamond": lambda x, y: abs(x) + abs(y) < 1,
    "triangle": lambda x, y: (2 * abs(x) < y + 1) & (y < 1),
    "cross": lambda x, y: (np.minimum(abs(x), abs(y)) < 0.3) & (np.maximum(abs(x), abs(y)) < 1),
}
PLACES = {
    "top left": (15, 15),
    "top right": (41, 15),
    "bottom left": (15, 41),
    "bottom right": (41, 41),
}
GROUNDS = {"black": 0.05, "grey": 0.5, "white": 0.95}

Scene = tuple[str, ...]
Tokenise = Callable[[list[str]], tuple[np.ndarray, np.ndarray]]


def draw(scene: Scene, random: np.random.Generator) -> np.ndarray:
    """Returns a noisy picture, with its channels first and centred on 0."""
    size, colour, shape, place, ground = scene
    left, top = PLACES[place] + random.uniform(-2, 2, 2)
    radius = SIZES[size] + random.uniform(-1, 1)
    y, x = np.mgrid[:SIDE, :SIDE]
    inside = SHAPES[shape]((x - left) / radius, (y - top) / radius)
    picture = np.where(inside, np.reshape(COLOURS[colour], (3, 1, 1)), GROUNDS[ground])
    noisy: np.ndarray = picture + random.normal(0, 0.03, picture.shape)
    return (noisy - 0.45) / 0.225


def pairs(scenes: Sequence[Scene], tokenise: Tokenise) -> dict[str, np.ndarray]:
    random = np.random.default_rng(len(scenes))
    ids, mask = tokenise(["a {} {} {} at the {} on {}".format(*scene) for scene in scenes])
    pixels = np.array([draw(scene, random) for scene in scenes], "f2")
    return {"pixels": pixels, "ids": ids, "mask": mask, "types": np.zeros_like(ids)}


def write_task(folder: Path, tokenise: Tokenise) -> None:
    """No held-out caption is trained on, although each of its words is."""
    scenes = list(itertools.product(SIZES, COLOURS, SHAPES, PLACES, GROUNDS))
    scenes = [scenes[i] for i in np.random.default_rng(0).permutation(len(scenes))]
    training = list(itertools.islice(itertools.cycle(scenes[HELD_OUT:]), TRAINED))
    save_file(pairs(training, tokenise), folder / "pairs.safetensors")
    save_file(pairs(scenes[:HELD_OUT], tokenise), folder / "held_out.safetensors")
    shutil.copy(Path(__file__).with_name("train.json"), folder)


class Pooled(torch.nn.Module):  # type: ignore[misc,unused-ignore]
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        embedding: torch.Tensor = self.model(pixels).pooler_output
        return embedding


def export_image_tower(model: torch.nn.Module, path: Path) -> None:
    torch.onnx.export(
        Pooled(model).eval(),
        (torch.zeros(2, 3, SIDE, SIDE),),
        path,
        input_names=["pixels"],
        dynamic_shapes=[{0: "batch"}],
        verbose=False,
    )


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in PUBLISHED.items():
        shutil.copyfile(hf_hub_download(*source), folder / name)
    export_image_tower(AutoModel.from_pretrained(IMAGE), folder / "image.onnx")
    tokenizer = AutoTokenizer.from_pretrained(TEXT)

    def tokenise(captions: list[str]) -> tuple[np.ndarray, np.ndarray]:
        tokens = tokenizer(captions, padding=True, return_tensors="np")
        return tokens["input_ids"], tokens["attention_mask"]

    write_task(folder, tokenise)


if __name__ == "__main__":
    main()
