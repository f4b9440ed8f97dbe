"""Draws the rows of plait-bench's table that are against a peer: chart.py < TABLE > CHART.svg"""

import math
import sys
from html import escape

PEERS = {"ONNX Runtime": "#1f77b4", "PyTorch": "#e8590c", "OpenVINO": "#7048e8"}
ROW, LABELS, BARS, TOP = 20, 400, 400, 56
SLOWEST, FASTEST = 0.5, 16


def x_of(speed: float) -> float:
    share = math.log(min(max(speed, SLOWEST), FASTEST) / SLOWEST) / math.log(FASTEST / SLOWEST)
    return round(LABELS + BARS * share, 1)


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'


def main() -> None:
    cells = [[cell.strip(" *") for cell in line.split("|")[1:]] for line in sys.stdin]
    rows = [(c[0], c[2], 1 / float(c[4])) for c in cells if len(c) > 5 and c[2] in PEERS]
    bottom = TOP + ROW * len(rows)
    width, height = LABELS + BARS + 50, bottom + 26
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    parts.append(
        text(12, 24, "Plait's speed on 2 CPU cores, as a multiple of", 'font-weight="bold"')
    )
    for i, (peer, colour) in enumerate(PEERS.items()):
        parts.append(f'<rect x="{360 + 120 * i}" y="14" width="12" height="12" fill="{colour}"/>')
        parts.append(text(378 + 120 * i, 24, peer))
    for speed in [0.5, 1, 2, 4, 8, 16]:
        stroke = "#333" if speed == 1 else "#ddd"
        parts.append(f'<path d="M{x_of(speed)} {TOP - 12}V{bottom}" stroke="{stroke}"/>')
        parts.append(text(x_of(speed), bottom + 16, f"{speed}×", 'text-anchor="middle"'))
    for i, (work, peer, speed) in enumerate(rows):
        y = TOP + ROW * i
        if i == 0 or work != rows[i - 1][0]:
            parts.append(text(LABELS - 8, y + 6, work, 'text-anchor="end"'))
        bar = f'd="M{x_of(1)} {y + 2}H{x_of(speed)}" stroke="{PEERS[peer]}" stroke-width="13"'
        parts += [f"<path {bar}/>", text(x_of(max(speed, 1)) + 5, y + 6, f"{speed:.3g}×")]
    size = f'width="{width}" height="{height}" font-family="sans-serif" font-size="12"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
