"""The limits of an H100 SXM, from its data sheet and the CUDA programming guide."""

from enum import IntEnum

import numpy as np

MULTIPROCESSORS = 132
BYTES_PER_CLOCK = 3.35e12 / 1.755e9  # This is for the whole GPU's memory.
WARP = 32
SECTOR_BYTES = 32
# An operand of this size stays in the 50 MB of L2 while others stream past.
CACHED_BYTES = 8 << 20


class Pipe(IntEnum):
    """What an instruction waits for. Every one takes an ISSUE slot, and most take nothing else."""

    ISSUE = 0
    ALU = 1  # Integer sums, logic, comparisons, selections and packing to half types.
    IMAD = 2
    F64 = 3
    XU = 4  # MUFU, most conversions, and counting bits.
    LSU = 5  # Shuffles, and passes of 128 bytes through shared memory and L1.
    MMA = 6  # The tensor cores.


# A warp's instruction holds each pipe of a multiprocessor for this many clocks.
CLOCKS = WARP / np.array([128, 64, 64, 64, 16, 32, 32])
MMA_FLOPS = 2 * 16 * 8 * 16  # One HMMA instruction does this much.

OPCODES = {
    Pipe.ALU: "BMSK F2FP FMNMX FSEL FSET FSETP HMNMX2 HSETP2 I2FP IABS IADD3 ISETP LEA LOP3 MOV "
    "P2R PLOP3 PRMT R2P SEL SGXT SHF VIADDMNMX VIMNMX",
    Pipe.IMAD: "IMAD VIADD",
    Pipe.F64: "DADD DFMA DMUL DSETP",
    Pipe.XU: "BREV F2F F2I FCHK FLO FRND I2F MUFU POPC",
    Pipe.LSU: "MATCH SHFL",
    Pipe.MMA: "HMMA",
}
PIPE_OF = {opcode: pipe for pipe, opcodes in OPCODES.items() for opcode in opcodes.split()}


def resident_blocks(threads: int, registers: int, shared_bytes: int) -> int:
    """Returns how many blocks a multiprocessor holds at once."""
    warps = threads // WARP
    # Each of four schedulers has 512 registers a lane, and allocates them in eights.
    warps_by_registers = 4 * (512 // (-(-registers // 8) * 8))
    by_shared_memory = (228 << 10) // (-(-shared_bytes // 128) * 128 + 1024)
    return min(32, min(64, warps_by_registers) // warps, by_shared_memory)
