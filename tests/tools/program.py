"""The command line under test. `tools/dev sanitize` puts a sanitized one in its place."""

import os
import unittest
from pathlib import Path

SANITIZED = os.environ.get("PLAIT_SANITIZED")
PLAIT = Path(SANITIZED or Path(__file__).resolve().parents[2] / "build/plait")
EMULATED = Path(__file__).resolve().parents[2] / "build/plait-emulated"
SANITIZER_OPTIONS = {name: x for name, x in os.environ.items() if name.endswith("SAN_OPTIONS")}

depends_on_memory_use = unittest.skipIf(SANITIZED, "a sanitizer takes memory of its own")
