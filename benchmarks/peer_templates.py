"""Checks tool calls in the model's own format, for every chat template in a folder that mentions tools.

    python -m benchmarks.peer_templates llama.cpp/models/templates

The template renders a reply with reasoning and two calls, which has to pass four checks: it parses back, it does so in
any pieces, the grammar of a required call allows it and no wrong one, and the next prompts start with it. All of that
runs twice: with the template's tags as control tokens, and as ordinary text. Replay also runs with thinking off.
"""

import argparse
import random
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np

from benchmarks.template_replies import (
    CALLS,
    CONTENT,
    REASONING,
    TOOLS,
    Writer,
    make_renderer,
    results,
    thinking_writer,
)
from warmslot.chat.parser import ReplyParser
from warmslot.chat.replay import ReplyStore, StoredCall, StoredReply, new_reply_id
from warmslot.chat.turns import Call, Turn, decode_arguments
from warmslot.errors import InvalidRequestError, StartupError
from warmslot.kernels.sampler_io import mask_of
from warmslot.structured.matcher import GrammarError, GrammarMatcher, GrammarTokenizer
from warmslot.structured.vocabulary import Vocabulary
from warmslot.text.escaping import unescaped
from warmslot.text.template import to_json

_WRONG_CALLS = [
    ("erase", {"code": "a", "text": "b"}),
    ("edit", {"code": "a"}),
    ("edit", {"code": "a", "mode": "other", "text": "b"}),
    ("edit_all", {"count": 10}),
    ("edit_all", {"count": "many"}),
    ("edit_all", {"count": 1, "extra": 2}),
    ("edit_all", {"count": 1, "places": [{"line": 2}]}),
]


class Outcome(NamedTuple):
    chat_format: str
    failed: list[str]  # the checks that failed, or why none could run
    lacks: list[str]  # what the template itself does not render
    misses_later: bool = False  # the template changes the prompt's start after a further call or question
    is_own_rendering: bool = True  # the template writes the calls; otherwise the server does

    @property
    def verdict(self) -> str:
        if self.chat_format == "generic" or not self.is_own_rendering:
            return "not counted"
        return "FAIL" if self.failed else "pass in part" if self.lacks else "pass"


class Trial:
    """Runs the checks with one vocabulary, which has a token for each byte and the given control tokens."""

    def __init__(self, source: str, variables: dict[str, Any], tags: list[str]) -> None:
        ids = {text: 256 + index for index, text in enumerate([*tags, "<stop>"])}
        self.pieces = [bytes([byte]) for byte in range(256)] + [text.encode() for text in ids]
        self.tokenizer = GrammarTokenizer(Vocabulary(msgpack.packb(self.pieces), frozenset(ids.values())))
        self.stop_mask = mask_of(np.array([ids["<stop>"]]), len(self.pieces))
        self.renderer = make_renderer(source, ids)
        self.writer, self._source = Writer(self.renderer, variables), source
        self.phase = self.renderer.render(self.writer.conversation()).phase

    def decoded(self, text: str) -> str:
        """Returns the text as it reaches the parser: without the control tokens that the parser has not asked for."""
        shown = self.renderer.markup_tokens(self.writer.conversation()).values()
        tokens = [token for token in self.tokenizer.spell(text) if token < 256 or token in shown]
        return b"".join(self.pieces[token] for token in tokens).decode()

    def parse(self, pieces: Iterable[str]) -> tuple[str, str, list[tuple[str, str]], list[str]]:
        """Returns the reasoning, the content and the calls, as a client puts them together, and the calls' own ids."""
        parser = ReplyParser(self.renderer.tool_parser, self.writer.conversation(), self.phase)
        deltas = [delta for piece in pieces for delta in parser.feed(piece)] + parser.feed("", last=True)
        calls, name, arguments = [], "", ""
        for kind, text in deltas:
            name, arguments = (text, "") if kind == "call" else (name, arguments + text * (kind == "arguments"))
            calls += [(name, arguments)] * (kind == "call_end")
        reasoning, content = (
            "".join(text for kind, text in deltas if kind == each) for each in ("reasoning", "content")
        )
        return reasoning, content, calls, [call.own_id for call in parser.parts.calls]

    def parses(self, reply: Turn, text: str) -> bool:
        reasoning, content, calls, _ = self.parse([self.decoded(text)])
        found = [(name, to_json(decode_arguments(arguments), sort_keys=True)) for name, arguments in calls]
        wanted = [(call.name, to_json(call.arguments, sort_keys=True)) for call in reply.calls]
        return (reasoning, content.strip(), found) == (reply.reasoning, reply.content, wanted)

    def streams(self, reply: Turn, text: str) -> bool:
        text, chance = self.decoded(text), random.Random(0)
        cuts = [[0, *sorted(chance.sample(range(len(text)), len(text) // size)), len(text)] for size in (1, 3, 9)]
        splits = ([text[start:end] for start, end in pairwise(ends)] for ends in cuts)
        whole = self.parse([text])
        return all(self.parse(pieces) == whole for pieces in splits)

    def allows(self, text: str, **options: Any) -> bool:
        """Returns whether each token is in the mask from which it would be sampled, and then the stop token is."""
        grammar = self.renderer.grammar(self.writer.conversation(**options), self.phase, None, has_budget=False)
        assert grammar, "the tools are strict"
        matcher = GrammarMatcher(self.tokenizer, grammar)
        for token in [*self.tokenizer.spell(text), len(self.pieces) - 1]:
            if not matcher.mask(self.stop_mask)[token >> 5] >> (token & 31) & 1:
                return False
            if token < len(self.pieces) - 1:
                matcher.take(token)
        return True

    def is_forced(self, reply: Turn, text: str) -> bool:
        """A required call and a named one, and with content a call that is merely strict."""
        if reply.content:
            return self.allows(text)

        def allows_call(call: Call, **options: Any) -> bool:
            return self.allows(self.writer.write(replace(reply, calls=(call,))), tool_choice="required", **options)

        answer = self.writer.write(replace(reply, content=CONTENT, calls=()))
        return (
            self.allows(text, tool_choice="required")
            and not self.allows(answer, tool_choice="required")
            and [allows_call(call, chosen_tools=frozenset(["edit_all"])) for call in CALLS] == [False, True]
            and not any(allows_call(Call("callid000", *wrong)) for wrong in _WRONG_CALLS)
        )

    def replays(self, reply: Turn, text: str, *, later: bool = False) -> bool:
        """A client returns the calls without the reasoning. With `later`, it does so twice, and then asks again."""
        store, turns = ReplyStore(self._source), list[Turn]()
        for step in range(1 + later):
            text = text.replace("callid00", f"callid{step}0")
            reasoning, content, calls, own_ids = self.parse([self.decoded(text)])
            stored = [StoredCall(*call, own_id) for call, own_id in zip(calls, own_ids, strict=False)]
            rendered = self.renderer.render(self.writer.conversation(*store.replay(b"", turns, TOOLS).turns))
            seen, reply_id = rendered.prompt + text, new_reply_id()
            store.put(b"", reply_id, StoredReply(rendered.reply_prefix + text, content, reasoning, stored))
            sent = [Call(f"call_{reply_id}{n}", name, decode_arguments(json)) for n, (name, json) in enumerate(calls)]
            turns += [returned := Turn("assistant", content, calls=tuple(sent)), *results(returned)]
        turns += [Turn("assistant", "Done."), Turn("user", "More.")] * later
        prompt = self.writer.prompt(*store.replay(b"", turns, TOOLS).turns)
        rest = prompt.removeprefix(seen)
        return rest != prompt and "Result-0" in rest and not rest.startswith(text[-8:]) and "finis" not in rest

    def failures(self, reply: Turn) -> list[str]:
        checks = {"parse": self.parses, "stream": self.streams, "grammar": self.is_forced, "replay": self.replays}
        text, failed = self.writer.write(reply), []
        for name, check in checks.items():
            try:
                failed += [name] * (not check(reply, text))
            except (GrammarError, InvalidRequestError) as error:
                failed.append(f"{name} ({error})")
        return failed


def replies_of(writer: Writer) -> tuple[list[Turn], list[str]]:
    """Returns the replies to check, one with content if calls can follow that, and what the template leaves out."""
    reply, lacks = Turn("assistant", "", REASONING, CALLS), []
    if not writer.renderer.caps.parallel_calls:
        lacks.append("two calls")
    talking = replace(reply, content=CONTENT)
    replies = [replace(reply, calls=(call,)) for call in CALLS] if lacks else [reply]
    prompts = writer.prompt(talking, opens_reply=False), writer.prompt(talking, *results(talking))
    bridges = {prompt.partition("finis")[0].partition(CONTENT)[2].partition("edit")[0] for prompt in prompts}
    if not lacks and len(bridges) == 1 and bridges != {""} and not writer.renderer.tool_parser.form.null_content:
        replies.append(talking)
    shown = [each if REASONING in unescaped(writer.write(each)) else replace(each, reasoning="") for each in replies]
    return shown, lacks + ["reasoning"] * (not any(each.reasoning for each in shown))


def check_template(source: str) -> Outcome:
    writer = thinking_writer(make_renderer(source, {}))
    tool_parser = writer.renderer.tool_parser
    if not tool_parser.is_native:
        return Outcome("generic", [], [])
    replies, lacks = replies_of(writer)
    trials = [Trial(source, writer.variables, tags) for tags in (writer.tags(), [])]
    failed = dict.fromkeys(name for trial in trials for reply in replies for name in trial.failures(reply))
    plain = Trial(source, {"enable_thinking": False}, writer.tags())
    reply = replies[0] if plain.phase == "thinking" else replace(replies[0], reasoning="")  # some have no such switch
    if not plain.replays(reply, plain.writer.write(reply)):
        failed["replay with thinking off"] = None
    misses_later = not failed and not trials[0].replays(replies[0], trials[0].writer.write(replies[0]), later=True)
    return Outcome(tool_parser.name, list(failed), lacks, misses_later, tool_parser.form.write_calls is None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--glob", default="*.jinja", help="which files of the folder to check")
    options = parser.parse_args()
    sources = {path.stem: path.read_text() for path in sorted(options.folder.glob(options.glob))}
    outcomes, slowest_s = [], 0.0
    for name, source in sources.items():
        if "tool" not in source.lower():
            continue
        try:
            start = time.process_time()
            make_renderer(source, {})  # the first one compiles the template
            slowest_s = max(slowest_s, time.process_time() - start)
            outcome = check_template(source)
        except (StartupError, InvalidRequestError) as error:
            outcome = Outcome("", [str(error)], [])
        notes = [f"fails: {', '.join(outcome.failed)}"] * bool(outcome.failed)
        notes += [f"the template renders no {' and no '.join(outcome.lacks)}"] * bool(outcome.lacks)
        notes += ["a later turn misses the cache"] * outcome.misses_later
        notes += ["the server writes the calls"] * (not outcome.is_own_rendering)
        print(f"{name:52}{outcome.chat_format:14}{outcome.verdict:14}{'; '.join(notes)}".rstrip(), flush=True)
        outcomes.append(outcome)
    partly = Counter(" and no ".join(each.lacks) for each in outcomes if each.verdict == "pass in part")
    whole = sum(each.verdict == "pass" for each in outcomes)
    print(f"\n{whole + partly.total()} of {len(outcomes)} pass, {whole} of them with two calls and reasoning.")
    for lack, count in partly.most_common():
        print(f"{count} pass where the template renders no {lack}.")
    missing = sum(each.misses_later for each in outcomes if each.verdict.startswith("pass"))
    print(f"With {missing} of those that pass, a turn after the next one misses the cache.")
    print(f"Compiling and probing a template took at most {slowest_s * 1000:.0f} ms.")


if __name__ == "__main__":
    main()
