"""Writes a function for each operator, and their stubs: write_operators.py PLAIT MODULE STUB

Everything comes from `plait schema`, which describes the registry of operators.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

# These take other arguments than their nodes in a graph file do, and are in graph.py.
WRITTEN_BY_HAND = {"constant", "grad", "model"}
RENAMED = {"not": "logical_not"}
NOT_ATTRIBUTES = {"$schema", "doc", "in", "op", "out", "params"}
TYPES = {
    "boolean": "bool",
    "dim": "int | str",
    "dtype": "DTypeLike",
    "integer": "int",
    "name": "str",
    "null": "None",
    "number": "float",
    "placement": "Placement",
}
HEADER = '''"""The operators, as functions of vars. This file is generated from their registry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from plait.graph import Graph, with_matches
from plait.placement import Placement
from plait.var import DTypeLike, Operand, Var, apply, as_list
'''


def type_of(schema: Schema) -> str:
    if "enum" in schema:
        return f"Literal{schema['enum']}"
    if choices := schema.get("anyOf") or schema.get("allOf"):
        return " | ".join(map(type_of, choices))
    if "items" in schema:
        return f"{type_of(schema['items'])} | Sequence[{type_of(schema['items'])}]"
    if "additionalProperties" in schema:
        return f"Mapping[str, {type_of(schema['additionalProperties'])}]"
    return TYPES[schema.get("type") or schema["$ref"].rpartition("/")[2]]


def inputs_of(schema: Schema) -> Iterator[tuple[str, str]]:
    """Yields each input as a parameter, and as an item of the node's list."""
    for word in filter(None, schema["description"].split(", ")):
        name = word.rstrip("?.")
        if name == "params":
            yield "params: Sequence[Var | str]", "*with_matches(loss, params)"
        elif word.endswith("..."):
            yield f"{name}: Sequence[Operand]", f"*as_list({name})"
        else:
            yield f"{name}: Operand" + (" | None = None" if word.endswith("?") else ""), name


def function(op: str, schema: Schema) -> tuple[str, str]:
    """Returns the signature with its docstring, and the body."""
    keys = schema["properties"]
    inputs = list(inputs_of(keys["in"]))
    positional = [parameter for parameter, _ in inputs] or ["graph: Graph"]
    keyword, values = [], []
    for name in (name for name in keys if name not in NOT_ATTRIBUTES):
        annotation = type_of(keys[name])
        if name in schema["required"]:
            positional.append(f"{name}: {annotation}")
        else:
            keyword.append(f"{name}: {annotation} = {keys[name]['default']!r}")
        is_list = "Sequence" in annotation and not annotation.startswith("Mapping")
        values.append(f"{name!r}: " + (f"as_list({name})" if is_list else name))
    parameters = ", ".join([*positional, *(["*", *keyword] if keyword else [])])
    single = keys["out"].get("maxItems") == 1
    signature = f"def {RENAMED.get(op, op)}({parameters}) -> {'Var' if single else 'list[Var]'}:"
    operands = ", ".join(item for _, item in inputs)
    call = f"apply({op!r}, [{operands}], {{{', '.join(values)}}}{'' if inputs else ', graph'})"
    docstring = f'    """{keys["op"]["description"]}"""'
    return f"\n\n{signature}\n{docstring}\n", f"    return {call}{'[0]' if single else ''}\n"


def main(plait: str, module: str, stub: str) -> None:
    schema = json.loads(subprocess.check_output([Path(plait).absolute(), "schema"]))
    rules = schema["definitions"]["node"]["allOf"]
    nodes = {rule["if"]["properties"]["op"]["const"]: rule["then"] for rule in rules}
    functions = {op: function(op, nodes[op]) for op in sorted(nodes.keys() - WRITTEN_BY_HAND)}
    header = f"{HEADER}\n__all__ = {[RENAMED.get(op, op) for op in functions]}\n"
    Path(module).write_text(header + "".join(head + body for head, body in functions.values()))
    Path(stub).write_text(header + "".join(head for head, _ in functions.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
