"""What a slot works out about a request before the device begins it. Slot actors import this, so it stays light."""

from array import array
from typing import NamedTuple

from warmslot.cache.hashes import TOKEN_BYTES, HashedTokens, shared_tokens
from warmslot.cache.messages import SaveSchedule
from warmslot.cache.shift.kv_shift import Stretch, common_stretches
from warmslot.engine.reuse.boundaries import CheckpointPlan, plan_checkpoints
from warmslot.requests import EngineRequest
from warmslot.settings import DiskSettings

MAX_LEAD_TOKENS = 128
"""How far a request may run past the last token that its receiver has acknowledged."""


class ShiftSearch(NamedTuple):
    """The runs of a region's tokens that a prompt has at other positions, with what the search assumed."""

    region_tokens: bytes  # packed
    skipped_tokens: int  # the start of the prompt, which was expected to be cached; 0 if the region has all of that
    stretches: tuple[Stretch, ...]

    def holds_for(self, region_tokens: bytes, cached_tokens: int) -> bool:
        """Tells whether a search of what is really there would find the same runs. They determine the logprobs."""
        starts_too_early = any(stretch.target < cached_tokens for stretch in self.stretches[:1])
        return region_tokens == self.region_tokens and cached_tokens >= self.skipped_tokens and not starts_too_early


class SequenceStart(NamedTuple):
    """Everything that the device needs to begin a request, so that its step thread need not scan the prompt."""

    request: EngineRequest  # its own `prompt` is not read
    prompt: HashedTokens
    checkpoints: CheckpointPlan
    saves: SaveSchedule
    kept_tokens: int  # the most of the region's tokens that stay in place; the device keeps those that really match
    shifts: ShiftSearch | None = None
    time_parts_ms: tuple[float, ...] = ()  # a reading of its `PromptClock` so far
    arrived_at: float = 0.0  # since when it has waited for the step thread, on the device's clock

    @classmethod
    def of(cls, request: EngineRequest, prompt: HashedTokens, disk: DiskSettings, has_state: bool) -> "SequenceStart":
        checkpoints = plan_checkpoints(request, prompt) if has_state else CheckpointPlan()
        is_saved = disk.folder and request.cache_prompt
        saves = SaveSchedule.of(disk, len(prompt), request.anchor_tokens) if is_saved else SaveSchedule()
        return cls(request, prompt, checkpoints, saves, len(prompt))

    def with_shifts(self, region_tokens: bytes, cached_tokens: int) -> "SequenceStart":
        """Searches the region's tokens for runs to shift, past the first `cached_tokens` of the prompt."""
        kept_tokens = shared_tokens(region_tokens, self.prompt.packed)
        old, new = array("i", region_tokens), array("i", self.prompt.packed[:-TOKEN_BYTES])
        stretches = tuple(common_stretches(old, new, max(kept_tokens, cached_tokens), self.request.cache_reuse))
        search = ShiftSearch(region_tokens, cached_tokens if cached_tokens > kept_tokens else 0, stretches)
        return self._replace(kept_tokens=kept_tokens, shifts=search)
