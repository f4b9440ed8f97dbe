"""Prints the shared library's version script: exports.py BUILD_INCLUDE_FOLDER

It exports the C API, and the classes and functions that the public headers define or declare.
"""

import re
import sys
from pathlib import Path

from headers import public_headers

NAMESPACES = ["5plait", "5plait6custom", "5plait8internal", "5plait8internal4cuda"]
# These match a class with a body, and a function, at the left margin.
CLASS = re.compile(r"^(?:class|struct) (\w+)[^;\n]*\{", re.MULTILINE)
FUNCTION = re.compile(r"^(?!class |struct )\w[^(\n=]*?(\w+)\(", re.MULTILINE)


def main() -> None:
    folder = Path(sys.argv[1])
    text = "".join((folder / header).read_text() for header in public_headers(folder))
    # The second stands for the arithmetic of dims, whose operators have mangled names.
    patterns = ["plait_*", "_ZN5plait[dmp][ilv]E*"]
    for namespace in NAMESPACES:
        for name in sorted({*CLASS.findall(text)}):
            starts = ["_ZN", "_ZN[KOR]", "_ZT[ISV]N"]
            patterns += [f"{start}{namespace}{len(name)}{name}*" for start in starts]
        for name in sorted({*FUNCTION.findall(text)}):
            patterns.append(f"_ZN{namespace}{len(name)}{name}[BEI]*")
    print("{ global:", *(f"  {pattern};" for pattern in patterns), "local: *; };", sep="\n")


if __name__ == "__main__":
    main()
