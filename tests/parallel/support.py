from tests.engine.rig import make_request, prompt
from warmslot.loading.devices import _divided
from warmslot.loading.model import open_model
from warmslot.settings import Settings

WIDE = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 64, "intermediate_size": 1280}
"""Two ranks add sums after both the heads and the FFN. Four add them only after the FFN, with unequal parts."""


def split(folder, shares, mode="layer", **fields):
    fields = {"slots": 3, "batch_tokens": 48, "context_tokens": 768, "cache_ram_mb": 16, "threads": 1} | fields
    settings = Settings.of(model=str(folder), device="cpu", checkpoint_ram_mb=32, split_mode=mode, **fields)
    return settings.updated(ranks=_divided(open_model(settings).weights, settings, 0, shares))


def embedded(rig):
    rig.serve(each := make_request(prompt(3, 100), 0, cache_prompt=False, pooling="none"))
    return b"".join(output.embedding for output in rig.outputs[each.id])
