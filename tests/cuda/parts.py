from functools import partial

from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.reference.comparisons.backend import Backend

CUDA = Backend(CudaRunner, "cuda")
FAST = Backend(partial(CudaRunner, fast_prefill=True), "cuda")
KINDS = ["f32", "f16", "bf16", "q8_0", "q4_0"]
