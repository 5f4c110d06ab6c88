"""What a launch line changes in a model: its RoPE, its metadata, and the context that it is built for."""

from dataclasses import dataclass, replace
from typing import Any, Self

from warmslot.settings import DeviceSettings, OverrideSettings

TOKENIZER_KEYS = "tokenizer.ggml."


@dataclass(frozen=True)
class Overrides(OverrideSettings):
    context: int = 0  # the tokens of one sequence under -c and -np; 0 without -c

    @classmethod
    def of(cls, settings: DeviceSettings) -> Self:
        batch = settings.batch
        sharing_slots = 1 if batch.kv_unified else batch.slots
        return cls(**vars(settings.overrides), context=-(-batch.context_tokens // sharing_slots))

    @property
    def changes_rope(self) -> bool:
        return replace(self, override_kv=(), context=0) != NO_OVERRIDES

    def metadata(self, prefix: str = "") -> dict[str, Any]:
        """Returns the values of --override-kv under `prefix`, keyed by the rest of each name."""
        return {key.removeprefix(prefix): value for key, value in self.override_kv if key.startswith(prefix)}

    def for_windows(self) -> Self:
        """Returns the overrides for window layers with their own RoPE. As in llama.cpp, its base and scale stay."""
        scaling = "linear" if self.rope_scaling == "none" else self.rope_scaling
        return replace(self, rope_scaling=scaling, rope_scale=None, rope_freq_base=None)


NO_OVERRIDES = Overrides()
