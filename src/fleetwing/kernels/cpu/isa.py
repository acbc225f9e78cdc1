"""The instruction sets that kernels are built for."""

import functools
import platform
from typing import NamedTuple

import llvmlite.binding as llvm


class Isa(NamedTuple):
    name: str
    features: tuple[str, ...]  # By LLVM's names.
    lanes: int  # float32s in a register.
    rows: int  # In a tile, which takes twice as many registers. An even number.
    halves: bool = True  # It converts float16.
    streams: bool = False  # Non-temporal prefetches are known to cost it no bandwidth.

    @property
    def panel(self) -> int:
        return 2 * self.lanes

    @property
    def bf16_dot(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def byte_products(self) -> bool:
        return "avx2" in self.features

    @property
    def int8_dot(self) -> bool:
        return "avx512vnni" in self.features or "avxvnni" in self.features


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_ARM = platform.machine().lower() in ("aarch64", "arm64")

ISAS = (  # Best first.
    Isa("avx512-bf16", (*_AVX512, "avx512vnni", "avx512bf16"), 16, 8),
    Isa("avx512-vnni", (*_AVX512, "avx512vnni"), 16, 8),
    Isa("avx512", _AVX512, 16, 8),
    Isa("avx2-vnni", (*_AVX2, "avxvnni"), 8, 6),
    Isa("avx2", _AVX2, 8, 6),
    Isa("portable", (), 4, 8 if _ARM else 4, halves=_ARM),
)


@functools.cache
def available() -> tuple[Isa, ...]:
    """Those that this processor can execute."""
    try:
        host = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot ask on every system.
        host = {}
    zen = bool(host.get("clzero"))  # No other family has this instruction.
    usable = (isa for isa in ISAS if all(host.get(feature) for feature in isa.features))
    return tuple(isa._replace(streams=zen) for isa in usable)
