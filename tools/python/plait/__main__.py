"""Becomes the `plait` command that the wheel brings."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    # Python ignores this signal, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin/plait", ["plait", *sys.argv[1:]])


if __name__ == "__main__":
    main()
