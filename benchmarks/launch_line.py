"""Four streams beside one, with compact KV, n-gram drafts and a shared system message all at once."""

import argparse
import sys
from statistics import median

from benchmarks.bandwidth import add_threads_flag
from benchmarks.servers import WARMSLOT, running
from warmslot.bench.endpoint import Endpoint
from warmslot.bench.workloads import Requests
from warmslot.errors import WarmslotError

LAUNCH_LINE = """
    -m Qwen3.8-27B-IQ4_NL.gguf --mmproj mmproj-F16.gguf
    -c 262144 --parallel 4 --kv-unified --no-cache-idle-slots
    -ctk kvarn4 -ctv kvarn4 --kv-tail-tokens 1024 --kv-tail-type f16
    --spec-type draft-mtp --spec-draft-n-max 3
    --spec-draft-type-k q4_0 --spec-draft-type-v q4_0
    -ngl all -fa on -b 2048 -ub 1024 --cache-reuse 256 --slot-prompt-similarity 0.5
"""
SYSTEM_TOKENS, QUESTION_TOKENS, CHAT_TOKENS = 200, 16, 1400
TARGET = 2.2


def with_ngrams(model: str) -> list[str]:
    """The line for a model that has neither an MTP head nor a projector."""
    return ["-m", model, *LAUNCH_LINE.replace("draft-mtp", "ngram-simple").split()[4:]]


def _rate(endpoint: Endpoint, seeds: range) -> tuple[float, float]:
    """Tokens a second, and the share of them that were drafted."""
    requests, reply_tokens = Requests(endpoint), CHAT_TOKENS - SYSTEM_TOKENS - QUESTION_TOKENS
    system = requests.make(0, SYSTEM_TOKENS, 0)["prompt"]
    bodies = [requests.make(seed, QUESTION_TOKENS, reply_tokens, cached=True) for seed in seeds]
    streams = endpoint.complete([body | {"prompt": system + body["prompt"]} for body in bodies])
    tokens = sum(stream.timings["predicted_n"] for stream in streams)
    accepted = sum(stream.timings.get("draft_n_accepted", 0) for stream in streams)
    return tokens / (max(stream.last_s for stream in streams) - streams[0].sent_s), accepted / tokens


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launch_line", description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    add_threads_flag(parser)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("| One stream, tokens/s | Drafted | Four streams | Drafted | Ratio |\n|---:|---:|---:|---:|---:|")
    ratios = []
    try:
        with running([*WARMSLOT, *with_ngrams(arguments.model), "-t", str(arguments.threads)]) as server:
            for seed in range(1, 5 * arguments.repeats, 5):
                one, four = (
                    _rate(server.endpoint, seeds) for seeds in (range(seed, seed + 1), range(seed + 1, seed + 5))
                )
                ratios.append(four[0] / one[0])
                print(
                    f"| {one[0]:.0f} | {one[1]:.0%} | {four[0]:.0f} | {four[1]:.0%} | {ratios[-1]:.2f}x |", flush=True
                )
    except WarmslotError as error:
        sys.exit(f"error: {error}")
    print(f"\nMedian {median(ratios):.2f}x; target {TARGET:g}x, {'met' if median(ratios) >= TARGET else 'missed'}.")


if __name__ == "__main__":
    main()
