"""A real server in which only the sampled tokens are scripted: by a grammar that allows just those.

It runs as `python -m tests.scripted serve ...`, with more routes: /script, /flags, /time-zone, and /prompt and
/control-tokens, which give the text and the control tokens of the last prompt.
"""

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

from tests.families import CONTROL_TOKENS, FAMILIES, GEMMA4_TOKENS, TEXT_TOKENS
from tests.server import Server

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+"  # line breaks stay together, as in Llama 3


def write_chat_model(folder, context=131072, kept_tokens=4096):
    """Tiny and random, with the start of SmolLM2's vocabulary and the markup of every family.

    A scripted token costs a grammar's pass over the vocabulary. With `kept_tokens` of None, the vocabulary is whole.
    """
    import tokenizers
    from huggingface_hub import hf_hub_download
    from tokenizers import pre_tokenizers

    from tests.tiny_models import write_tiny_model

    described = json.loads(Path(hf_hub_download(SMOL, "tokenizer.json")).read_bytes())
    if kept_tokens:
        bpe = described["model"]
        kept = bpe["vocab"] = {text: token for text, token in bpe["vocab"].items() if token < kept_tokens}
        bpe["merges"] = [merge for merge in bpe["merges"] if merge.replace(" ", "") in kept]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(described))
    words = pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated")
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, spelling])
    tokenizer.add_special_tokens(CONTROL_TOKENS + GEMMA4_TOKENS)
    tokenizer.add_tokens(TEXT_TOKENS)
    size = -(-tokenizer.get_vocab_size() // 64) * 64
    write_tiny_model(folder, vocab_size=size, context=context, tied=True, num_hidden_layers=1)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class ScriptedServer(Server):
    module = "tests.scripted"
    family = FAMILIES["smollm2"]

    def use(self, family, *flags):
        """As good as a restart with that template and these flags for all but the KV cache, and much quicker."""
        self.family = FAMILIES[family]
        self.json("/flags", ["--chat-template", self.family.template, *map(str, flags)])

    def say(self, content="", calls=(), reasoning="Let me see.", **options):
        self.sample(self.family.write(content, calls, reasoning), **options)

    def sample(self, text, *, when="", by_character=False, spelled=""):
        """Scripts the next reply to a prompt that holds `when`. The request's own grammar has to allow the text.

        The model spells the control tokens in the part `spelled` with ordinary tokens.
        """
        options = {"when": when, "split": by_character, "spelled": spelled}
        self.json("/script", {"text": text, "stop": self.family.stop(text)} | options)


def _serve():
    from warmslot import cli
    from warmslot.api.http.routes import ROUTES, Route
    from warmslot.api.monitoring.trace_file import TraceFile
    from warmslot.api.pipeline.request import GenerationRequest
    from warmslot.api.router.dispatch import waking
    from warmslot.chat.content import PartsTemplate
    from warmslot.flags.parsing import parse_flags
    from warmslot.requests import Grammar
    from warmslot.text.built_in_templates import template_source
    from warmslot.text.escaping import Escaper

    script, last_prompt, real_requests = [], [], GenerationRequest.engine_requests

    async def scripted(app, request):
        tokenizer, last_prompt[:] = app.model.tokenizer, request.prompt
        prompt = tokenizer.decode(request.prompt) if any(reply["when"] for reply in script) else ""
        if not (reply := next((reply for reply in script if reply["when"] in prompt), None)):
            return request
        script.remove(reply)
        text = reply["text"].replace(reply["spelled"], Escaper(tokenizer.control_tokens).text(reply["spelled"]))
        if request.grammar:
            await app.constraints.check(request.grammar._replace(prefix=request.grammar.prefix + text))
        pieces = list(reply["text"]) if reply["split"] else [text]
        tokens = [token for piece in [*pieces, reply["stop"]] for token in tokenizer.encode_escaped(piece)]
        return dataclasses.replace(request, grammar=Grammar("start: " + " ".join(f"<[{token}]>" for token in tokens)))

    async def requests(request):
        return [await scripted(request.app, each) for each in await real_requests(request)]

    async def add_reply(app, ctx):
        script.append(await ctx.parse(dict, dict))
        await ctx.send_json(len(script))

    async def show_prompt(app, ctx):
        await ctx.send_json(app.model.tokenizer.decode(last_prompt))

    async def show_control_tokens(app, ctx):
        spellings = {token: text for text, token in app.model.tokenizer.control_tokens.items()}
        await ctx.send_json([spellings[token] for token in last_prompt if token in spellings])

    async def change_time_zone(app, ctx):
        os.environ["TZ"] = await ctx.parse(str, str)
        time.tzset()
        await ctx.send_json({})

    async def change_flags(models, ctx):
        (app,) = models.apps
        settings, _ = parse_flags([*sys.argv[2:], *await ctx.parse(list, list)], {})
        source = template_source(settings.template.chat_template, None, jinja=settings.template.jinja)
        template = PartsTemplate(source, bos_token="<|endoftext|>", eos_token="<|im_end|>")
        model, constraints = dataclasses.replace(app.model, template=template), app.constraints
        models.shared.__init__(TraceFile(settings.status.trace_path))
        models.settings = settings
        models.models[0].listing = models.models[0].listing._replace(settings=settings)
        app.__init__(settings, model, app.limits, app.runtime, models.shared)
        app.constraints = constraints
        script.clear()
        await ctx.send_json({})

    GenerationRequest.engine_requests = requests
    ROUTES.update({"/script": Route({"POST": waking(add_reply)}), "/flags": Route({"POST": change_flags})})
    ROUTES["/prompt"] = Route({"GET": waking(show_prompt)})
    ROUTES["/control-tokens"] = Route({"GET": waking(show_control_tokens)})
    ROUTES["/time-zone"] = Route({"POST": waking(change_time_zone)})
    return cli.main()


if __name__ == "__main__":
    sys.exit(_serve())
