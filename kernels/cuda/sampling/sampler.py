"""The GPU sampler. One kernel copies the logits and notes each chunk's peak; in the next, a block samples each row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, kernel
from warmslot.kernels.cuda.sampling.block import MAX_THREADS, block_threads, thread_count
from warmslot.kernels.cuda.sampling.candidates import (
    CHUNK,
    OUT,
    TOKEN_BITS,
    ZERO,
    Candidates,
    Row,
    all_tokens,
    highest,
    limited,
    log_of,
    peak_of,
    total_mass,
)
from warmslot.kernels.cuda.sampling.chain import apply_step
from warmslot.kernels.cuda.sampling.look_back import look_back, mu_after
from warmslot.kernels.cuda.sampling.selection import likeliest_first, portion, spare_list, token_reaching
from warmslot.kernels.cuda.sampling.wire import (
    HEADER_WORDS,
    Header,
    Output,
    Record,
    integer,
    most_output_words,
    most_request_words,
    output_bounds,
    read_outputs,
    request_words,
)
from warmslot.kernels.sampler_io import SamplerInput, SamplerOutput

_COPY_THREADS = 64


class _Inputs(NamedTuple):
    """Both kernels' parameters: the model's logits, the rows' scratch for copies of them, and the encoded draws."""

    logits: Floats
    stride: int
    vocab_size: int
    room: int
    copies: Floats
    request: Ints


class Sampler:
    """Samples the first rows of `logits`, which it leaves unchanged. A step is `load`, `launch` and `fetch`.

    Each only queues work on torch's current stream, so any number of steps can be in flight. `launch` alone belongs
    in a graph. It also leaves each row's token in `tokens`, and its `mu` beside it, for the next step.
    """

    def __init__(self, logits: torch.Tensor, vocab_size: int, allocate: device.Allocate = device.zeros) -> None:
        max_rows, stride = logits.shape
        assert stride % 4 == 0 and stride >= vocab_size
        if vocab_size > 1 << TOKEN_BITS:
            raise ValueError(f"the GPU samples from at most {1 << TOKEN_BITS} tokens, not {vocab_size}")
        room, request_size = -(-vocab_size // (4 * CHUNK)) * 4 * CHUNK, most_request_words(max_rows, vocab_size)
        sizes = max_rows * (room + room // CHUNK), request_size, max_rows * 2 * room, most_output_words(max_rows)
        copies, request, self._lists, self._outputs = (allocate(n, dtype=torch.int32) for n in sizes)
        self.tokens = allocate(max_rows, dtype=torch.int32)
        self._inputs = _Inputs(logits, stride, vocab_size, room, copies, request)
        self._mus, self._bounds = allocate(max_rows, dtype=torch.float32), [0]
        self._draws: Sequence[SamplerInput] = ()

    def load(self, draws: Sequence[SamplerInput]) -> None:
        inputs, self._draws, self._bounds = self._inputs, tuple(draws), output_bounds(draws)
        device.upload(inputs.request, request_words(draws, self._bounds))
        if any(draw.unseen for draw in draws):
            where = {"request": inputs.request, "reals": inputs.request, "tokens": self.tokens, "mus": self._mus}
            look_back.launch(
                (len(draws),), block_threads(inputs.vocab_size), lists=self._lists, room=inputs.room, **where
            )

    def launch(self, rows: int) -> None:
        """Serves any number of draws up to `rows`."""
        inputs, chunks = self._inputs, self._inputs.room // CHUNK
        copy_threads = min(chunks, _COPY_THREADS)
        _copy_logits.launch((-(-chunks // copy_threads), rows), copy_threads, inputs=inputs)
        where = {"lists": self._lists, "outputs": self._outputs, "out_reals": self._outputs, "tokens": self.tokens}
        where |= {"reals": inputs.request, "mus": self._mus}
        _sample_rows.launch((rows,), block_threads(inputs.vocab_size), 0, inputs=inputs, **where)

    def fetch(self) -> Callable[[], list[SamplerOutput]]:
        """Returns a function that reads this step's outputs, once the device has done all that is queued so far."""
        draws, bounds = self._draws, self._bounds
        if not draws:
            return list
        words = device.download(self._outputs[: bounds[-1]])
        return lambda: read_outputs(draws, bounds, words.numpy())


@device_function
def _copy_at(index: Any, room: int) -> Any:
    return index * (room + room // CHUNK)


@device_function
def _copied(logit: Any, token: Any, vocab_size: int) -> Any:
    return limited(logit) if token < vocab_size else OUT


@kernel(_COPY_THREADS)
def _copy_logits(inputs: _Inputs) -> None:
    logits, stride, vocab_size, room, copies, request = inputs
    block, index, _ = p.block_index()
    chunk, peak = block * p.block_size() + p.thread_index(), OUT
    if index >= request[0] or chunk * CHUNK >= room:
        return
    for offset in range(0, CHUNK, 4):
        token = chunk * CHUNK + offset
        raw = p.load_4_floats(logits, index * stride + token, token < vocab_size)
        four = (
            _copied(raw[0], token, vocab_size),
            _copied(raw[1], token + 1, vocab_size),
            _copied(raw[2], token + 2, vocab_size),
            _copied(raw[3], token + 3, vocab_size),
        )
        p.store_4_floats(copies, _copy_at(index, room) + token, four, True)
        peak = p.maximum(peak, highest(four))
    copies[_copy_at(index, room) + room + chunk] = peak


@kernel(MAX_THREADS)
def _sample_rows(
    inputs: _Inputs, reals: Floats, lists: Ints, outputs: Ints, out_reals: Floats, tokens: Ints, mus: Floats
) -> None:
    """`reals` and `out_reals` point to the same memory as the request and `outputs`."""
    logits, stride, vocab_size, room, copies, request = inputs
    index = p.block_index()[0]
    if index >= request[0]:
        return
    row = Row(copies, _copy_at(index, room), lists, index * 2 * room, room)
    header = Record(request, reals, 1 + index * HEADER_WORDS)
    output = Record(outputs, out_reals, integer(header, Header.OUTPUT_AT))
    steps = integer(header, Header.STEP_COUNT)
    reported_step = steps if integer(header, Header.POST_SAMPLING) else 0

    candidates, reported_peak, reported_log_mass = all_tokens(row), ZERO, ZERO
    for step in range(steps + 1):
        # Without `opaque`, the addresses that any step uses are computed before the loop, and registers spill.
        header, vocab_size = Record(request, reals, p.opaque(header.start)), p.opaque(vocab_size)
        row = Row(copies, p.opaque(row.logits_at), lists, p.opaque(row.lists_at), room)
        if step == steps:  # before the report, which overwrites what adaptive_p has left in the spare list
            _draw(row, candidates, header, vocab_size, output)
        if step == reported_step and integer(header, Header.TOP_LOGPROBS) >= 0:
            reported_peak, reported_log_mass = _report(row, candidates, integer(header, Header.TOP_LOGPROBS), output)
        if step < steps:
            candidates = apply_step(row, candidates, integer(header, Header.STEPS + step), header, vocab_size)

    if p.thread_index() == 0:
        tokens[index] = token = outputs[output.start + Output.TOKEN]
        raw = limited(logits[index * stride + token])
        out_reals[output.start + Output.RAW_LOGPROB] = raw - reported_peak - reported_log_mass
        mus[index] = out_reals[output.start + Output.MU]


@device_function
def _draw(row: Row, candidates: Candidates, header: Record, vocab_size: int, output: Record) -> None:
    """Writes the token that the draw's chance picks, its logprobs among the candidates, and the next `mu`."""
    peak = peak_of(row, candidates)
    mass = total_mass(row, candidates, peak)
    token = token_reaching(row, candidates, peak, portion(mass, integer(header, Header.CHANCE)) + 1)
    token = min(token, vocab_size - 1)  # even if all are banned, the next step looks it up
    if p.thread_index() == 0:
        output.words[output.start + Output.TOKEN] = token
        output.reals[output.start + Output.LOGPROB] = row.logits[row.logits_at + token] - peak - log_of(mass)
        output.words[output.start + Output.FORMER_LOGPROB] = row.lists[spare_list(row, candidates) + token]
        output.reals[output.start + Output.MU] = mu_after(header, output)


@device_function
def _report(row: Row, candidates: Candidates, wanted: Any, output: Record) -> tuple[Any, Any]:
    """Writes the top logprobs. Returns the peak and the log of the mass, which turn a logit into a logprob."""
    peak, count = peak_of(row, candidates), np.int64(0)
    log_mass = log_of(total_mass(row, candidates, peak))
    if wanted:
        best = likeliest_first(row, candidates, wanted)
        count = best.size
        for place in range(p.thread_index(), count, thread_count()):
            token, at = np.int64(row.lists[best.list_at + place]), output.start + Output.TOP + 2 * place
            output.words[at], output.reals[at + 1] = token, row.logits[best.logits_at + token] - peak - log_mass
    if p.thread_index() == 0:
        output.words[output.start + Output.TOP_COUNT] = count
    return peak, log_mass


KERNELS = look_back, _copy_logits, _sample_rows
