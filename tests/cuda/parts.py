from functools import partial

from warmslot.kernels.cuda.program import CudaProgram
from warmslot.kernels.reference.comparisons.backend import Backend

CUDA = Backend(CudaProgram, "cuda")
FAST = Backend(partial(CudaProgram, fast_prefill=True), "cuda")
KINDS = ["f32", "f16", "bf16", "q8_0", "q4_0"]
