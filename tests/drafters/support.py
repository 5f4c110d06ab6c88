"""Models with drafters, and sequences that are driven through their runners as an engine would."""

from contextlib import closing, contextmanager
from unittest.mock import patch

from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.sampler_io import SamplerInput, SamplerParams
from warmslot.loading import builder
from warmslot.loading.model import open_model
from warmslot.settings import DraftSettings, Settings

LIMITS = EngineLimits(batch_tokens=128, sequences=3, context_tokens=512, pages=24, states=6, draft_tokens=4)
GREEDY = SamplerParams(top_logprobs=2)


def drafted(target, drafter="", draft_kv="f16", kind=None, **settings):
    """By a model, or else by its own head."""
    kind = kind or ("draft-simple" if drafter else "draft-mtp")
    draft = DraftSettings((kind,), str(drafter), kv_format=KvFormat(draft_kv, draft_kv))
    return Settings.of(model=str(target), draft=draft, device="cpu", threads=1, **settings)


def undrafted(settings):
    return settings.updated(draft=DraftSettings())


@contextmanager
def running(settings, weights=None, limits=LIMITS):
    """The runner, whose `drafter` and `drafter_logits` are there for tests to look at."""
    built, build = [], builder.build_runner

    def noting(ops, *arguments, **options):
        built.append((ops, build(ops, *arguments, **options)))
        return built[-1][1]

    with patch.object(builder, "build_runner", noting):
        runner = builder.load_runner(weights or open_model(settings).weights, limits, settings)
    if len(built) > 1:
        runner.drafter, runner.drafter_logits = built[-1][1], built[-1][0][-1].logits
    with closing(runner):
        yield runner


class Sequence:
    """All its tokens but the last have been computed, once its prompt has."""

    def __init__(self, tokens, pages, state=0, position=0, params=GREEDY):
        self.tokens, self.pages, self.state, self.position = list(tokens), list(pages), state, position
        self.params, self.answers, self.accepted = params, [], 0

    def chunk(self, draft=(), most=512):
        tokens = self.tokens[self.position :][:most]
        if self.position + len(tokens) < len(self.tokens):
            return SequenceChunk(tokens, self.position, self.pages, state=self.state)
        *checks, draw = (SamplerInput(self.params, len(self.tokens) + index) for index in range(len(draft) + 1))
        return SequenceChunk([*tokens, *draft], self.position, self.pages, draw, self.state, checks=checks)

    def commit(self, chunk, answers):
        certain = len(chunk.tokens) - len(chunk.checks)
        self.position += certain
        for index, drawn in enumerate(answers):
            self.answers.append(drawn)
            self.tokens.append(drawn.token)
            if list(chunk.tokens[certain + index :][:1]) != [drawn.token]:
                break
            self.position, self.accepted = self.position + 1, self.accepted + 1


def step(runner, chunks):
    """Given for each sequence."""
    answers = iter(runner.run(list(chunks.values())))
    for sequence, chunk in chunks.items():
        sequence.commit(chunk, [next(answers) for _ in chunk.draws])


def read(runner, sequence):
    while not sequence.answers:
        step(runner, {sequence: sequence.chunk(most=LIMITS.batch_tokens)})
    return sequence


def generate(runner, sequence, count, draft_tokens=0):
    """Answers with how many tokens were drafted."""
    drafted_tokens = 0
    read(runner, sequence)
    while (left := count - len(sequence.answers)) > 0:
        [draft] = runner.propose([sequence.chunk()], [min(draft_tokens, left - 1)])
        step(runner, {sequence: sequence.chunk(draft)})
        drafted_tokens += len(draft)
    return drafted_tokens


def blobs_of(runner, sequence, has_state):
    starts = range(0, sequence.position, 64)
    pages = [runner.read_rows(sequence.pages[at // 64], min(64, sequence.position - at)) for at in starts]
    return pages, runner.read_state(sequence.state, sequence.position) if has_state else b""
