"""Chooses the instruction set of the kernels."""

from warmslot.kernels.cpu.isa.features import FEATURES
from warmslot.kernels.cpu.isa.neon import NEON_DOTPROD, NEON_I8MM
from warmslot.kernels.cpu.isa.portable import PORTABLE
from warmslot.kernels.cpu.isa.record import InstructionSet
from warmslot.kernels.cpu.isa.x86 import AVX2, AVX512, AVX512_VNNI, AVX_VNNI

INSTRUCTION_SETS = (AVX512_VNNI, AVX512, AVX_VNNI, AVX2, NEON_I8MM, NEON_DOTPROD, PORTABLE)
"""The fastest come first."""


def choose_isa(features: set[str]) -> InstructionSet:
    return next(isa for isa in INSTRUCTION_SETS if isa.features <= features)


ISA = choose_isa(FEATURES)
TUNING = ISA.tuning
