"""What a run would do."""

import json
from typing import Any

from plait import _core


class Plan:
    """A plan shows as its picture in a notebook, and prints as its nodes after the passes.

    `report` is what `plait plan --json` prints: shapes, pieces, memory and moves.
    """

    def __init__(self, report: _core.PlanReport) -> None:
        self.report: dict[str, Any] = json.loads(report.json())
        self.nodes = report.nodes
        self.instructions = report.instructions
        self.svg = report.picture

    def _repr_svg_(self) -> str:
        return self.svg

    def __str__(self) -> str:
        return self.nodes

    def __repr__(self) -> str:
        counts = ("kernels", "copies", "moved_bytes", "memory_bytes")
        return f"Plan({', '.join(f'{count}={self.report[count]}' for count in counts)})"
