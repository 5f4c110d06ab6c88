"""Cancels a request that fills a long context and reuses its pages. Replies must equal those of a fresh pool."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator

from benchmarks.gpu_models import driving, llama, random_prompt, random_weights
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.paging import pages_for
from warmslot.loading.gpu import open_gpu
from warmslot.models.architecture import kv_shape
from warmslot.models.spec import ModelSpec
from warmslot.requests import EngineOutput

CONTEXTS = (81_920, 262_144)
WIDE_BYTES = 1 << 32  # of f16: past 2^31 bytes, and past 2^31 elements


def wide_model(context_tokens: int) -> ModelSpec:
    """Returns a small model with enough layers for one context's KV to need 64-bit offsets."""
    layer_bytes = pages_for(context_tokens) * kv_shape(llama(1, 1024, 2048, 16, 8, 128, 4096)).page_bytes
    return llama(WIDE_BYTES // layer_bytes + 2, 1024, 2048, 16, 8, 128, 4096)


def _replies(outputs: Iterable[EngineOutput]) -> dict[int, list[tuple[object, ...]]]:
    replies = defaultdict(list)
    for output in outputs:
        if output.token is not None:
            replies[output.request_id].append((output.token, output.logprob, output.top, output.finish))
    return replies


def check(spec: ModelSpec, context_tokens: int, reply_tokens: int, batch_tokens: int) -> Iterator[tuple[str, bool]]:
    """The pool has room for one long request and one short. Whichever begins second gets the high pages."""
    long, doomed = (random_prompt(spec, context_tokens - reply_tokens, seed) for seed in (0, 1))
    short = random_prompt(spec, 3, 2)
    limits = EngineLimits(batch_tokens, 2, context_tokens, pages_for(context_tokens) + 1)
    with driving(random_weights(spec, "bf16"), limits) as driver:

        def begin(slot_id: int, prompt: list[int], cached: bool = False) -> int:
            return driver.begin(slot_id, prompt, reply_tokens, cached, logprobs=4)

        first = begin(1, short)
        cold_short = _replies(driver.outputs())[first]
        first = begin(0, long)
        cold_long = _replies(driver.outputs())[first]
        yield "a reply up to the context's end", len(cold_long) == len(cold_short) == reply_tokens

        driver.cancel(1)  # the last page of the prompt is copied, which takes this one's
        again, outputs = begin(0, long, cached=True), list(driver.outputs())
        is_cached = outputs[-1].cached_tokens == len(long) - 1
        yield "the same from the cache", _replies(outputs)[again] == cold_long and is_cached

        begin(0, doomed)
        next(output for output in driver.outputs() if output.token is not None)
        driver.cancel(0)
        reusing, beside = begin(0, long), begin(1, short)
        replies = _replies(driver.outputs())
        yield "after a cancel while decoding", [replies[reusing], replies[beside]] == [cold_long, cold_short]

        begin(0, doomed)
        next(output for output in driver.outputs() if output.read_tokens >= len(doomed) // 3)
        driver.cancel(0)
        reusing = begin(0, short)
        yield "after a cancel while reading the prompt", _replies(driver.outputs())[reusing] == cold_short


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="sizes for the simulator")
    cases = [(wide_model(context), context, 16, 2048) for context in CONTEXTS]
    if parser.parse_args().toy:
        cases = [(llama(1, 32, 32, 1, 1, 32, 32), 8, 2, 3)]
    open_gpu()
    failures = 0
    for spec, context_tokens, *sizes in cases:
        for name, is_right in check(spec, context_tokens, *sizes):
            print(f"{'ok' if is_right else 'FAILED':<8}context of {context_tokens:,}: {name}", flush=True)
            failures += not is_right
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
