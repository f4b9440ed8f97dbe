"""Says how a var is placed on the mesh."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from plait import _core


@dataclasses.dataclass(frozen=True)
class Shard:
    """Splits a var along `axis`: as evenly as whole blocks of `unit` allow, or into `sizes`."""

    axis: int = 0
    _: dataclasses.KW_ONLY
    unit: int = 1
    sizes: Sequence[int] = ()


@dataclasses.dataclass(frozen=True)
class Partial:
    """The pieces add up to the value."""


Placement: TypeAlias = Mapping[str, Shard | Partial]


def declared(placement: Placement | int | None) -> dict[str, _core.Shard] | int:
    """Converts the placement of an input, a param or a state. A number is a mesh position."""
    if isinstance(placement, int):
        return placement
    shards = {}
    for axis, how in (placement or {}).items():
        if not isinstance(how, Shard):
            raise ValueError(f'the placement on "{axis}" must be a Shard, not {how!r}')
        shards[axis] = _core.Shard(how.axis, how.unit, how.sizes)
    return shards
