"""Measures four streams beside one, with quantised KV, n-gram drafts and a shared system message all at once."""

import argparse
import sys
from pydoc_data.topics import topics

from benchmarks.bandwidth import add_threads_flag
from benchmarks.servers import WARMSLOT, running
from benchmarks.speculation import TOPICS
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
    """Returns the command line for a model that has neither an MTP head nor a projector."""
    return ["-m", model, *LAUNCH_LINE.replace("draft-mtp", "ngram-simple").split()[4:]]


def _chat(endpoint: Endpoint, seed: int) -> list[int]:
    rules = endpoint.json("/tokenize", {"content": topics["execmodel"]})["tokens"][:SYSTEM_TOKENS]
    system = endpoint.json("/detokenize", {"tokens": rules})["content"]
    messages = [{"role": "system", "content": system}, {"role": "user", "content": TOPICS[seed % len(TOPICS)]}]
    prompt = endpoint.json("/apply-template", {"messages": messages})["prompt"]
    return endpoint.json("/tokenize", {"content": prompt})["tokens"]


def _random_words(endpoint: Endpoint, seed: int) -> list[int]:
    """The model soon repeats itself, so drafts fill the batch even of one stream."""
    requests = Requests(endpoint)
    return requests.make(0, SYSTEM_TOKENS, 0)["prompt"] + requests.make(seed, QUESTION_TOKENS, 0)["prompt"]


WORKLOADS = {"chats": (_chat, -1), "undrafted": (_chat, 0), "random-words": (_random_words, -1)}


def _rate(endpoint: Endpoint, prompts: dict[int, list[int]], most_drafts: int) -> tuple[float, float]:
    """Returns the tokens a second, and the share of them that were drafted. Each seed makes one prompt."""
    fields = {"ignore_eos": True, "speculative.n_max": most_drafts}
    streams = endpoint.complete(
        [
            fields | {"prompt": prompt, "n_predict": CHAT_TOKENS - len(prompt), "seed": seed}
            for seed, prompt in prompts.items()
        ]
    )
    tokens = sum(stream.timings["predicted_n"] for stream in streams)
    accepted = sum(stream.timings.get("draft_n_accepted", 0) for stream in streams)
    return tokens / (max(stream.last_s for stream in streams) - streams[0].sent_s), accepted / tokens


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launch_line", description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    add_threads_flag(parser)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()
    print(f"| Prompts | One stream, tokens/s | Drafted | Four streams | Drafted | Ratio (target {TARGET:g}x) |")
    print("|---|---:|---:|---:|---:|---:|")
    try:
        with running([*WARMSLOT, *with_ngrams(arguments.model), "-t", str(arguments.threads)]) as server:
            for name in arguments.workloads:
                prompt, most_drafts = WORKLOADS[name]
                for first in range(1, 5 * arguments.repeats, 5):
                    one, four = (
                        _rate(server.endpoint, {seed: prompt(server.endpoint, seed) for seed in seeds}, most_drafts)
                        for seeds in ([first], range(first + 1, first + 5))
                    )
                    cells = f"{one[0]:.0f} | {one[1]:.0%} | {four[0]:.0f} | {four[1]:.0%} | {four[0] / one[0]:.2f}x"
                    print(f"| {name} | {cells} |", flush=True)
    except WarmslotError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
