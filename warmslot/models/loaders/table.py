"""The rearrangements that a family can ask for in a file's tensors. None of them reads a matrix."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.models.loaders.hf.quantised.matrix import QuantisedMatrix
from warmslot.models.loaders.tensors import Tensor
from warmslot.models.loaders.views import Dequantised, Floats, Mxfp4, Picked, Stacked, Transposed

_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d{1,9})\.weight")


class TensorTable:
    """Holds a model's tensors under GGUF's names. A tensor that a method looks for may be absent."""

    def __init__(self, tensors: Mapping[str, Tensor], hidden_size: int) -> None:
        self.tensors = dict(tensors)
        self._hidden_size = hidden_size

    def rename(self, old: str, new: str) -> None:
        """Replaces a part of each name. If the result is taken, the tensor keeps its name, and is refused later."""
        for name in self._names_with(old):
            if name.replace(old, new) not in self.tensors:
                self.tensors[name.replace(old, new)] = self.tensors.pop(name)

    def repeat(self, old: str, new: str) -> None:
        """Gives tensors a second name, in which a part of the first is replaced."""
        self.tensors |= {name.replace(old, new): self.tensors[name] for name in self._names_with(old)}

    def drop(self, pattern: str) -> None:
        """Leaves out each tensor whose name the regular expression is found in."""
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if not re.search(pattern, name)}

    def take_factors(self, part: str, vector: str) -> None:
        """Moves the factors of each stack of experts to a vector, in whose name `vector` replaces `part`."""
        for name in self._names_with(part):
            if (stack := self.tensors[name]).factors:
                self._add(name.replace(part, vector), Floats.of(stack, np.resize(stack.factors, stack.shape[0])))
                self.tensors[name] = replace(stack, factors=())

    def convert(self, pattern: str, function: Callable[[NDArray], NDArray]) -> None:
        """Applies a function to the values of each small tensor whose name the regular expression is found in."""
        for name in filter(re.compile(pattern).search, self.tensors):
            self.tensors[name] = Floats.of(self.tensors[name], function(self.tensors[name].read_vector()))

    def derive(self, names: Sequence[str], function: Callable[..., Mapping[str, NDArray]]) -> None:
        """Replaces some small tensors, if all are there, by those that a function makes of their values."""
        if all(name in self.tensors for name in names):
            sources = [self.tensors.pop(name) for name in names]
            for name, values in function(*(each.read_vector() for each in sources)).items():
                self._add(name, Floats.of(sources[0], values))

    def drop_constant(self, name: str, integers: Sequence[int]) -> None:
        """Leaves out a list that only repeats what the configuration implies."""
        if (tensor := self.tensors.pop(name, None)) and not tensor.holds(integers):
            raise StartupError(f"tensor {tensor.name} does not hold the numbers that the configuration implies")

    def drop_padding(self, name: str, rows: int) -> None:
        """Keeps only the first rows of a matrix."""
        if (tensor := self.tensors.get(name)) and len(tensor.shape) == 2 and tensor.rows > rows:
            self.tensors[name] = Picked.of(tensor, tensor.rows, range(rows))

    def split_by_head(self, layer: int, fused: str, parts: Mapping[str, int], heads: int, transposed: str) -> None:
        """Splits a matrix that has the parts' rows head by head, into stacks with a matrix for each head."""
        if not (whole := self.tensors.pop(f"blk.{layer}.{fused}.weight", None)):
            return
        whole.require_shape((heads * (period := sum(parts.values())), whole.shape[-1]))
        for (part, rows), end in zip(parts.items(), accumulate(parts.values()), strict=True):
            picked = Picked.of(Dequantised.of(whole), period, range(end - rows, end))
            stack = replace(picked, shape=(heads, rows, whole.shape[-1]))
            self._add(f"blk.{layer}.{part}.weight", Transposed.of(stack) if part == transposed else stack)

    def stack_experts(self) -> None:
        """Joins the experts of an early GGUF file, which has a tensor such as blk.0.ffn_up.7.weight for each."""
        stacks: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)
        for match in filter(None, map(_ONE_EXPERT.fullmatch, list(self.tensors))):
            stacks[f"{match[1]}_exps.weight"].append((int(match[2]), self.tensors.pop(match[0])))
        for name, numbered in stacks.items():
            self._add(name, Stacked.of_experts(name, numbered))

    def transpose_floats(self, part: str) -> None:
        """Swaps the rows and columns in stacks of floats, and of their FP8 or INT8 forms."""
        for name in self._names_with(part):
            if len((tensor := self.tensors[name]).shape) == 3 and not isinstance(tensor, Mxfp4 | Stacked):
                self.tensors[name] = (
                    tensor.transposed() if isinstance(tensor, QuantisedMatrix) else Transposed.of(tensor)
                )

    def as_one_row(self, part: str) -> None:
        for name in self._names_with(part):
            if len((tensor := self.tensors[name]).shape) == 1:
                self.tensors[name] = replace(tensor, shape=(1, *tensor.shape))

    def mark_interleaved(self, part: str, heads: int) -> None:
        """Notes that each head has the two rows of a RoPE pair side by side, so that reading reorders them."""
        for name in self._names_with(part):
            self.tensors[name] = replace(self.tensors[name], interleaved_heads=heads)

    def split(
        self, layer: int, fused: str, parts: Mapping[str, int], turns: int = 1, experts: int = 0, streams: int = 1
    ) -> None:
        """Splits a projection of the residual streams, and its bias. Each part takes so many rows, `turns` times."""
        period, stack = sum(parts.values()), (experts,) if experts else ()
        for suffix, columns in (("weight", (streams * self._hidden_size,)), ("bias", ())):
            if not (whole := self.tensors.pop(f"blk.{layer}.{fused}.{suffix}", None)):
                continue
            whole.require_shape((*stack, turns * period, *columns))
            for (part, rows), end in zip(parts.items(), accumulate(parts.values()), strict=True):
                picked = (Picked.of if columns else _picked_values)(whole, period, range(end - rows, end))
                self._add(f"blk.{layer}.{part}.{suffix}", picked)

    def join(self, layer: int, parts: Iterable[str], joined: str) -> None:
        """Makes one matrix of some that `split` has taken from the same tensor."""
        found = [self.tensors.pop(f"blk.{layer}.{part}.weight", None) for part in parts]
        if picked := tuple(each for each in found if each):
            first, rows = picked[0], sum(each.rows for each in picked)
            whole = Stacked(first.name, first.type, (rows, first.shape[-1]), picked, factors=first.factors)
            self._add(f"blk.{layer}.{joined}.weight", whole)

    def _add(self, name: str, view: Tensor) -> None:
        if name in self.tensors:
            raise StartupError(f"tensor {name} is stored twice: on its own, and in {view.name}")
        self.tensors[name] = view

    def _names_with(self, part: str) -> list[str]:
        return [name for name in self.tensors if part in name]


def _picked_values(whole: Tensor, period: int, taken: range) -> Floats:
    return Floats.of(whole, whole.read_vector().reshape(-1, period)[:, taken].reshape(*whole.shape[:-1], -1))
