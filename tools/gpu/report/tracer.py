"""Steps some blocks of a launch through a kernel's code, and counts what their warps issue.

Threads at one instruction move as a group, the earliest group first. They diverge at branches, and
wait for each other where the code tells a GPU to.
"""

from collections import defaultdict

import numpy as np

from . import arithmetic
from .accesses import Accesses
from .h100 import PIPE_OF, WARP, Pipe
from .memory import Array, GlobalMemory
from .sass import INSTRUCTION_BYTES, Instruction, Operand
from .threads import Launch, Threads, TraceError

JUMPS = {"BRA", "BRX", "BRXU", "CALL", "RET", "EXIT"}
MEETINGS = {"BSYNC", "WARPSYNC", "BAR"}
MOST_STEPS = 5_000_000
BARRIER_RESULT = Operand("UR254")  # It is kept in a register that does not exist.


def join(groups: dict[int, Array], pc: int, mask: Array) -> None:
    if mask.any():
        groups[pc] = groups[pc] | mask if pc in groups else mask


class Tracer:
    def __init__(self, launch: Launch, blocks: Array, memory: GlobalMemory, exact: bool) -> None:
        self._launch = launch
        self._code = launch.kernel.code
        self._t = t = Threads(launch, blocks)
        self._accesses = Accesses(launch, t, memory, exact)
        self._ready = {0: t.active}
        self._waiting: dict[int, Array] = {}
        # Each convergence barrier expects these threads.
        self._expected: dict[str, Array] = defaultdict(lambda: np.zeros(t.count, bool))
        self._issued = np.zeros((t.count // WARP, len(Pipe)), np.int64)
        self.steps = 0
        self.traffic = self._accesses.traffic

    def run(self) -> Array:
        """Gives each block's warp instructions, by pipe."""
        with np.errstate(all="ignore"):
            while self._ready or self._release():
                pc = min(self._ready)
                self._advance(pc, self._ready.pop(pc))
        self._issued[:, Pipe.LSU] += self._accesses.passes
        return np.asarray(self._issued.reshape(-1, self._launch.threads // WARP, len(Pipe)).sum(1))

    def _advance(self, pc: int, group: Array) -> None:
        """Runs a group until it may diverge, must wait, or catches up with another."""
        t, issued = self._t, [0] * len(Pipe)
        t.activate(group)
        while True:
            i = self._code[pc]
            issued[Pipe.ISSUE] += 1
            if i.opcode in PIPE_OF:
                issued[PIPE_OF[i.opcode]] += 1
            mask = group if i.guard is None else group & t.flag(i.guard)
            try:
                if i.opcode in JUMPS:
                    join(self._ready, pc + 1, group & ~self._jump(pc, i, mask))
                    break
                if i.opcode in MEETINGS:
                    join(self._waiting, pc, mask)
                    join(self._ready, pc + 1, group & ~mask)
                    break
                if mask is group:
                    self._execute(i)
                elif mask.any():
                    t.activate(mask)
                    self._execute(i)
                    t.activate(group)
            except (TraceError, KeyError, ValueError) as error:
                where = f"{self._launch.kernel.name} at {pc * INSTRUCTION_BYTES:#x}"
                raise TraceError(f"{where}: {i.text}: {error}") from error
            pc += 1
            if pc in self._ready:
                join(self._ready, pc, group)
                break
        self._issued += np.outer(t.by_warp(group).any(1), issued)
        self.steps += issued[Pipe.ISSUE]
        if self.steps > MOST_STEPS:
            raise TraceError(f"{self._launch.kernel.name} does not seem to end")

    def _execute(self, i: Instruction) -> None:
        t = self._t
        if i.opcode in Accesses.OPCODES:
            self._accesses.execute(i)
        elif i.opcode == "BSSY":
            self._expected[i.operands[0].name] |= t.active
        elif i.opcode == "BREAK":
            leaving = t.active & t.flag(i.operands[0]) if len(i.operands) > 1 else t.active
            self._expected[i.operands[-1].name] &= ~leaving
        elif i.opcode == "B2R" and i.modifiers == ("RESULT",):
            t.write(i.operands[0], t.bits(BARRIER_RESULT))
            for predicate in i.operands[1:]:
                t.write(predicate, t.bits(BARRIER_RESULT) != 0)
        else:
            arithmetic.execute(t, i)

    def _jump(self, pc: int, i: Instruction, mask: Array) -> Array:
        """Takes a jump, and returns the threads that took it."""
        t = self._t
        if not {"REL", "NOINC", "NODEC", "DIV", "CONV", "U"}.issuperset(i.modifiers):
            raise TraceError("this jump is not known")
        operands = list(i.operands)
        if operands and operands[0].is_predicate:
            mask = mask & t.flag(operands.pop(0))
        if "DIV" in i.modifiers or "CONV" in i.modifiers:
            members = t.u32(operands.pop(0)) if len(operands) > 1 else np.uint32(2**32 - 1)
            missing = t.live & ~t.active & (members >> t.lane & 1 != 0)
            diverged = self._any_among(missing, WARP)
            mask = mask & (diverged if "DIV" in i.modifiers else ~diverged)
        if i.opcode == "EXIT":
            t.live = t.live & ~mask
        elif len(operands) == 1:
            join(self._ready, int(operands[0].name), mask)
        else:
            # RET's register counts from a label, and BRX's from an offset to the next instruction.
            register, base = operands[0], int(operands[1].name, 0)
            base = pc + 1 + base // INSTRUCTION_BYTES if "BRX" in i.opcode else base
            targets = base + t.each(t.bits(register).view(np.int32)) // INSTRUCTION_BYTES
            for target in np.unique(targets[mask]):
                join(self._ready, int(target), mask & (targets == target))
        return mask

    @staticmethod
    def _any_among(mask: Array, size: int) -> Array:
        """Tells each thread whether the mask has any of its warp, or of its block."""
        return np.repeat(mask.reshape(-1, size).any(1), size)

    def _release(self) -> bool:
        """Releases the earliest barrier that is complete. Returns False if no thread waits."""
        t = self._t
        for pc, group in sorted(self._waiting.items()):
            i = self._code[pc]
            arrived = np.logical_or.reduce(
                [mask for at, mask in self._waiting.items() if self._meets(i, self._code[at])]
            )
            missing = t.live & ~arrived
            if i.opcode == "BSYNC":
                missing &= self._expected[i.operands[0].name]
            elif i.opcode == "WARPSYNC" and i.operands and "ALL" not in i.modifiers:
                named = np.where(group, t.u32(i.operands[0]), 0)
                members = np.repeat(np.bitwise_or.reduce(t.by_warp(named), axis=1), WARP)
                missing &= members >> t.lane & 1 != 0
            size = self._launch.threads if i.opcode == "BAR" else WARP
            if not (freed := group & ~self._any_among(missing, size)).any():
                continue
            if i.opcode == "BSYNC":
                self._expected[i.operands[0].name] &= ~freed
            elif i.opcode == "BAR":
                self._pass_barrier(i, freed)
            # Threads that reached the same barrier by another instruction go on as well.
            for at, mask in list(self._waiting.items()):
                if self._meets(i, self._code[at]):
                    going = mask & self._any_among(freed, size)
                    del self._waiting[at]
                    join(self._waiting, at, mask & ~going)
                    join(self._ready, at + 1, going)
            return True
        if self._waiting:
            raise TraceError(f"the threads of {self._launch.kernel.name} wait for each other")
        return False

    @staticmethod
    def _meets(a: Instruction, b: Instruction) -> bool:
        return a.opcode == b.opcode and (a.opcode != "BSYNC" or a.operands == b.operands)

    def _pass_barrier(self, i: Instruction, freed: Array) -> None:
        t = self._t
        if i.modifiers[0] == "SYNC" and len(i.operands) == 1:
            return
        if i.modifiers[0] != "RED" or len(i.operands) != 2:
            raise TraceError(f"{i.text}: only barriers of a whole block are known")
        votes = (t.flag(i.operands[1]) & freed).reshape(-1, self._launch.threads).sum(1)
        voters = freed.reshape(-1, self._launch.threads).sum(1)
        result = {"OR": votes > 0, "AND": votes == voters, "POPC": votes}[i.modifiers[1]]
        t.activate(freed)
        t.write(BARRIER_RESULT, result.astype(np.uint32)[t.slot])
