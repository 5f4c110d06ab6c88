"""Models with drafters, and sequences that are driven through their programs as an engine would."""

from contextlib import closing, contextmanager
from dataclasses import replace
from unittest.mock import patch

from warmslot.kernels.interface import Capacity, Segment
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.sampler_io import Draw, Recipe
from warmslot.loading import builder
from warmslot.models.model import open_model
from warmslot.settings import DraftSettings, Settings

CAPACITY = Capacity(batch_tokens=128, sequences=3, context_tokens=512, pages=24, states=6, draft_tokens=4)
GREEDY = Recipe(top_logprobs=2)


def drafted(target, drafter="", draft_kv="f16", kind=None, **settings):
    """By a model, or else by its own head."""
    kind = kind or ("draft-simple" if drafter else "draft-mtp")
    draft = DraftSettings((kind,), str(drafter), kv_format=KvFormat(draft_kv, draft_kv))
    return Settings(str(target), draft=draft, device="cpu", threads=1, **settings)


def undrafted(settings):
    return replace(settings, draft=DraftSettings())


@contextmanager
def running(settings, weights=None, capacity=CAPACITY):
    """The program, whose `drafter` and `drafter_logits` are there for tests to look at."""
    built, build = [], builder.build_program

    def noting(ops, *arguments, **options):
        built.append((ops, build(ops, *arguments, **options)))
        return built[-1][1]

    with patch.object(builder, "build_program", noting):
        program = builder.load_program(weights or open_model(settings).weights, capacity, settings)
    if len(built) > 1:
        program.drafter, program.drafter_logits = built[-1][1], built[-1][0][-1].logits
    with closing(program):
        yield program


class Sequence:
    """All its tokens but the last have been computed, once its prompt has."""

    def __init__(self, tokens, pages, state=0, position=0, recipe=GREEDY):
        self.tokens, self.pages, self.state, self.position = list(tokens), list(pages), state, position
        self.recipe, self.answers, self.accepted = recipe, [], 0

    def segment(self, draft=(), most=512):
        tokens = self.tokens[self.position :][:most]
        if self.position + len(tokens) < len(self.tokens):
            return Segment(tokens, self.position, self.pages, state=self.state)
        *checks, draw = (Draw(self.recipe, len(self.tokens) + index) for index in range(len(draft) + 1))
        return Segment([*tokens, *draft], self.position, self.pages, draw, self.state, checks=checks)

    def commit(self, segment, answers):
        certain = len(segment.tokens) - len(segment.checks)
        self.position += certain
        for index, drawn in enumerate(answers):
            self.answers.append(drawn)
            self.tokens.append(drawn.token)
            if list(segment.tokens[certain + index :][:1]) != [drawn.token]:
                break
            self.position, self.accepted = self.position + 1, self.accepted + 1


def step(program, segments):
    """Given for each sequence."""
    answers = iter(program.run(list(segments.values())))
    for sequence, segment in segments.items():
        sequence.commit(segment, [next(answers) for _ in segment.draws])


def read(program, sequence):
    while not sequence.answers:
        step(program, {sequence: sequence.segment(most=CAPACITY.batch_tokens)})
    return sequence


def generate(program, sequence, count, draft_tokens=0):
    """Answers with how many tokens were drafted."""
    drafted_tokens = 0
    read(program, sequence)
    while (left := count - len(sequence.answers)) > 0:
        [draft] = program.propose([sequence.segment()], [min(draft_tokens, left - 1)])
        step(program, {sequence: sequence.segment(draft)})
        drafted_tokens += len(draft)
    return drafted_tokens


def images_of(program, sequence, has_state):
    starts = range(0, sequence.position, 64)
    pages = [program.read_rows(sequence.pages[at // 64], min(64, sequence.position - at)) for at in starts]
    return pages, program.read_state(sequence.state, sequence.position) if has_state else b""
