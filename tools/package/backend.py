"""The build backend for pip. `tools/dev` fetches the toolchain, and then runs meson-python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import rattler


def dev(*arguments: str) -> None:
    # Where there is no conda, tools/dev needs a python3 that has rattler. Pip's own PYTHONPATH
    # holds a hook for this interpreter, which the toolchain's must not run.
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(Path(rattler.__file__).parents[1]),
    }
    subprocess.run(["tools/dev", *arguments], env=environment, check=True)


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    dev("wheel")
    [wheel] = Path("dist").glob("plait-*.whl")
    shutil.copy(wheel, wheel_directory)
    return wheel.name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    dev("exec", "python", "-c", f"import mesonpy; mesonpy.build_sdist({sdist_directory!r})")
    return max(Path(sdist_directory).glob("plait-*.tar.gz"), key=os.path.getmtime).name
