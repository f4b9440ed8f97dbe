"""Fine-tunes MiniLM to find a word's definition, and reports retrieval before and after.

usage: finetune.py FOLDER [OPTIONS OF plait run...]

The text is WordNet 3.0, copyright 2006 by Princeton University, under the licence at the head of
its data files. Debian's wordnet-base has it; WNSEARCHDIR names another copy.
"""

import csv
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import prepare
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
WORDNET = Path(os.environ.get("WNSEARCHDIR", "/usr/share/wordnet"))
BATCH, STEPS, HELD_OUT = 128, 300, 4000
LONGEST = {"word": 8, "definition": 24}


def read_pairs() -> list[tuple[str, str]]:
    """Returns shuffled pairs. No word or definition repeats, so no held-out one is trained on."""
    senses = []
    for part in ["noun", "verb", "adj", "adv"]:
        for line in (WORDNET / f"data.{part}").read_text().splitlines():
            if not line.startswith(" "):
                word = line.split()[4].split("(")[0].replace("_", " ").lower()
                senses.append((word, line.split(" | ")[1].split(";")[0].strip()))
    random.Random(0).shuffle(senses)
    words = {definition: word for word, definition in dict(senses).items()}
    return [(word, definition) for definition, word in words.items()]


def tokenise(pairs: list[tuple[str, str]]) -> dict[str, dict[str, np.ndarray]]:
    texts = zip(LONGEST, zip(*pairs, strict=True), strict=True)
    return {tower: prepare.tokenise(list(text), LONGEST[tower]) for tower, text in texts}


def plait(*args: object) -> None:
    subprocess.run([ROOT / "build/plait", "run", *map(str, args)], check=True, stdout=sys.stderr)


def write_task(folder: Path, pairs: list[tuple[str, str]]) -> list[object]:
    """Returns the arguments that train on the pairs."""
    subprocess.run(
        [ROOT / "build/examples/example-minilm", folder / "train.json", "train"], check=True
    )
    inputs = {
        f"{tower}.{n}": x for tower, named in tokenise(pairs).items() for n, x in named.items()
    }
    save_file(inputs, folder / "pairs.safetensors")
    weights = prepare.fetch_weights()
    return [folder / "train.json", "-i", folder / "pairs.safetensors", "--weights", weights]


def retrieval(folder: Path, weights: Path, pairs: list[tuple[str, str]]) -> str:
    embeddings = []
    texts, results = folder / "texts.safetensors", folder / "embeddings.safetensors"
    for inputs in tokenise(pairs).values():
        save_file(inputs, texts)
        graph = ROOT / "examples/minilm/graph.json"
        plait(graph, "-i", texts, "--weights", weights, "--batch", BATCH, "-o", results)
        embeddings.append(load_file(results)["embedding"])
    scores = embeddings[0] @ embeddings[1].T
    ranks = (scores >= scores.diagonal()[:, None]).sum(1)
    return f"first {np.mean(ranks == 1):.1%}, in the first ten {np.mean(ranks <= 10):.1%}"


def draw(losses: list[float]) -> str:
    """Draws each step's loss, and the mean of the last 20."""
    top = float(np.ceil(max(losses)))
    means = [float(np.mean(losses[max(i - 19, 0) : i + 1])) for i in range(len(losses))]
    parts = ['<rect width="640" height="270" fill="white"/><text x="8" y="16">loss</text>']
    for level in np.linspace(0, top, 5):
        y = 230 - 200 * level / top
        parts.append(
            f'<path d="M44 {y:g}h580" stroke="#ddd"/><text x="8" y="{y + 4:g}">{level:g}</text>'
        )
    for step in range(0, len(losses) + 1, 50):
        x = 44 + 580 * step / len(losses)
        parts.append(f'<text x="{x:.0f}" y="246" text-anchor="middle">{step}</text>')
    parts.append('<text x="334" y="264" text-anchor="middle">step</text>')
    for values, style in [
        (losses, 'stroke="#a5c8e4"'),
        (means, 'stroke="#1f77b4" stroke-width="2"'),
    ]:
        points = (
            f"{44 + 580 * (i + 1) / len(losses):.0f},{230 - 200 * v / top:.0f}"
            for i, v in enumerate(values)
        )
        parts.append(f'<polyline fill="none" {style} points="{" ".join(points)}"/>')
    size = 'width="640" height="270" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or not WORDNET.exists():
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    pairs = read_pairs()
    held_out, training = pairs[:HELD_OUT], pairs[HELD_OUT : HELD_OUT + BATCH * STEPS]
    checkpoint, tuned, log = (
        folder / n for n in ["checkpoint.safetensors", "model.safetensors", "log.csv"]
    )
    before = retrieval(folder, prepare.fetch_weights(), held_out)
    saving = ["--save", checkpoint, "--save-every", 50, "--resume", checkpoint, "--export", tuned]
    plait(*write_task(folder, training), "--batch", BATCH, "--log", log, *saving, *sys.argv[2:])
    with log.open() as rows:
        (folder / "loss.svg").write_text(draw([float(row["loss"]) for row in csv.DictReader(rows)]))
    after = retrieval(folder, tuned, held_out)
    print(f"A word's definition, among {HELD_OUT:,} held out\nbefore: {before}\nafter:  {after}")


if __name__ == "__main__":
    main()
