"""Finds the operations that can share a launch, because nothing else reads what passes between them."""

from collections.abc import Iterator, Sequence

from warmslot.kernels import ops
from warmslot.kernels.cuda.matmul.activations import F32
from warmslot.kernels.cuda.matmul.packing import input_form, packed_type
from warmslot.kernels.ops import Buffer, Op

_KEEPING_COLUMNS = ops.CopyColumns | ops.PickColumns | ops.ClipLength | ops.AttendToParts | ops.Convolve


def _inputs(op: Op) -> list[Buffer]:
    named = [value for name, value in vars(op).items() if isinstance(value, Buffer) and name != "out"]
    if isinstance(op, ops.Matmul | ops.SigmoidGate | ops.Experts | ops.SumRanks):
        return [*named, op.out] if op.residual else named
    return [*named, op.out] if isinstance(op, _KEEPING_COLUMNS | ops.Add | ops.Broadcast) else named


def _readers(buffer: Buffer, later: Sequence[Op]) -> Iterator[Op]:
    """Yields the operations that read the buffer, up to the one that next writes it."""
    for op in later:
        if buffer in _inputs(op):
            yield op
        if getattr(op, "out", None) is buffer:
            return


def form_wanted(buffer: Buffer, later: Sequence[Op]) -> int:
    """Returns the 16-bit form that matmuls take if only they read the buffer, and otherwise float32."""
    forms = set()
    for op in _readers(buffer, later):
        if isinstance(op, ops.Matmul) and op.out is not buffer:
            weights = op.weights
        elif isinstance(op, ops.Experts) and not op.on_host and buffer not in (op.scores, op.out):
            weights = op.ups
        elif isinstance(op, ops.MatmulByHead):
            weights = (op.weight,)
        else:
            return F32
        forms |= {input_form(packed_type(weight)) for weight in weights}
    return forms.pop() if len(forms) == 1 else F32


def next_takes_source(product: Buffer, later: Sequence[Op]) -> bool:
    """Returns whether the next operation can compute the buffer from a `Source` as it reads.

    The operations of the first two cases write the buffer. The others do not, so no later operation may need it.
    """
    match later[0] if later else None:
        case ops.RmsNorm(x=x) | ops.LayerNorm(x=x) | ops.RopeStore(qkv=x):
            return x is product
        case ops.SoftCap(x=x, out=out) if out is x:
            return x is product
        case (
            ops.ActAndMul(x=x)
            | ops.SelectSampled(x=x)
            | ops.LinearAttention(x=x)
            | ops.Experts(scores=x, on_host=False)
        ):
            takes = x is product
        case ops.Activate(x=x) | ops.TanhGates(gates=x):
            takes = x is product
        case ops.SigmoidGate(x=x, gate=gate):
            takes = product in (x, gate)
        case _:
            return False
    return takes and _inputs(later[0]).count(product) == 1 and not any(_readers(product, later[1:]))
