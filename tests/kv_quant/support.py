"""Tiny real models with quantised KV, on engines that are sized and named as a server's are."""

from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache

from tests.engine.rig import Rig, with_states
from tests.tiny_models import write_tiny_model
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.paging import pages_for
from warmslot.loading.builder import load_runner
from warmslot.loading.cache_setup import cache_settings
from warmslot.loading.model import open_model
from warmslot.models.architecture import kv_shape, with_kv_format
from warmslot.settings import DraftSettings, Settings
from warmslot.speculative.building import with_drafter

CONTEXT_TOKENS = 1024
MODELS = {
    "plain": ("llama", {}),
    "one layer": ("llama", {"num_hidden_layers": 1}),
    "other rope": ("llama", {"num_hidden_layers": 1, "rope_parameters": {"rope_theta": 500.0}}),
    "paged window": ("mistral", {"sliding_window": 300}),
    "window": ("gpt_oss", {}),
    "hybrid": ("qwen3_5", {}),
}


def case(model, keys, values=None, tail_tokens=0, tail_type=None):
    return model, KvFormat.of(keys, values or keys, tail_tokens, tail_type)


def case_id(value):
    return ", ".join(map(str, value))


class Models:
    def __init__(self, folder):
        self._folder = folder
        self._written = cache(self._write)
        self._opened = cache(self._open)

    def _write(self, model):
        family, config = MODELS[model]
        return str(write_tiny_model(self._folder / model, family, head_dim=64, **config))

    def _open(self, model):
        return open_model(Settings.of(model=self._written(model))).weights

    def bench(self, model, kv_format):
        return Bench(with_kv_format(self._opened(model), kv_format))

    def drafted_bench(self, model, kv_format, drafter):
        draft = DraftSettings(("draft-simple",), self._written(drafter), kv_format=KvFormat("q8_0", "q8_0"))
        return Bench(
            open_model(Settings.of(model=self._written(model), kv_format=kv_format, draft=draft)).weights, draft
        )


class Bench:
    """One model in one format."""

    def __init__(self, weights, draft=None):
        self.weights, self.kv, self._draft = weights, with_drafter(kv_shape(weights.spec), weights), draft

    @contextmanager
    def rig(self, steps_in_flight=1, slots=4, context=CONTEXT_TOKENS, pages=0, batch_tokens=96, **fields):
        """Further keywords are settings."""
        settings = Settings.of(cache_ram_mb=0, checkpoint_ram_mb=64, device="cpu", threads=1).updated(**fields)
        limits = EngineLimits(batch_tokens, slots, context, pages or 4 * slots * pages_for(context))
        limits = replace(limits, draft_tokens=4 * bool(self._draft))
        if self.kv.has_state:
            limits = with_states(limits, settings.cache.checkpoints > 0)
        runner = load_runner(self.weights, limits, settings)
        caching = cache_settings(self.weights, runner, limits, settings)._asdict()
        draft = self._draft or DraftSettings()
        rig = Rig(steps_in_flight, limits, runner, self.weights.spec.vocab_size, draft=draft, **caching)
        with closing(rig.engine):
            yield rig

    def cold(self, *requests, context=CONTEXT_TOKENS):
        """Each alone, in few steps, with nothing cached and no checkpoint taken."""
        with self.rig(slots=1, context=context, batch_tokens=512, checkpoints=0) as rig:
            for number, each in enumerate(requests):
                rig.serve(replace(each, tenant=b"%d" % number))
            return [rig.result(each) for each in requests]
