"""Everything that a server is started with, in small groups.

The flags' defaults are declared here. A field's name occurs in only one group, the disk's and the drafter's aside.
"""

import os
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, Self

from warmslot.kernels.cuda.runtime.choices import Choice
from warmslot.kernels.kv_format import KvFormat
from warmslot.requests import CacheOptions, Pooling

ReasoningFormat = Literal["auto", "none", "deepseek", "deepseek-legacy"]
SplitMode = Literal["none", "layer", "tensor"]
Drafter = Literal["ngram-simple", "draft-simple", "draft-mtp"]

MAX_FRONT_ENDS = 255
TENSOR_RANKS = 1, 2, 4, 8
"""The numbers of devices that tensor parallelism takes."""


@dataclass(frozen=True)
class SourceSettings:
    model: str = ""  # a GGUF file, a folder or a hub name
    hf_repo: str = ""  # repo[:quant]
    hf_file: str = ""
    hf_token: str = field(default="", repr=False)
    offline: bool = False
    quantize: Literal["q8_0", "q4_0"] | None = None

    @property
    def given_name(self) -> str:
        """Names the model before it has been found. Bytes of a path that are not UTF-8 are replaced."""
        return os.fsencode(self.hf_repo or PurePath(self.model).name).decode(errors="replace")


@dataclass(frozen=True)
class OverrideSettings:
    """Each field has its flag's name, and None leaves the model's own value."""

    rope_scaling: Literal["none", "linear", "yarn"] | None = None
    rope_scale: float | None = None
    rope_freq_base: float | None = None
    yarn_orig_ctx: int | None = None
    yarn_ext_factor: float | None = None
    yarn_attn_factor: float | None = None
    yarn_beta_slow: float | None = None
    yarn_beta_fast: float | None = None
    override_kv: tuple[tuple[str, bool | int | float | str], ...] = ()  # GGUF's keys, with their values


@dataclass(frozen=True)
class AdapterSettings:
    loras: tuple[tuple[str, float], ...] = ()  # each adapter's path, with its scale
    applies_loras: bool = True  # if not, all start at the scale 0


@dataclass(frozen=True)
class TemplateSettings:
    chat_template: str | None = None  # Jinja source, in place of the model's
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    jinja: bool = True  # if not, chats use a built-in template and take no tools


@dataclass(frozen=True)
class VisionSettings:
    mmproj: str = ""  # a GGUF file with a vision encoder
    uses_vision: bool = True
    vision_on_gpu: bool = True
    image_min_tokens: int = 0  # 0: the model's
    image_max_tokens: int = 0


@dataclass(frozen=True)
class HardwareSettings:
    device: Literal["auto", "cpu", "cuda"] = "auto"
    gpus: tuple[int, ...] = ()  # indexes among the visible GPUs; empty: any
    gpu_layers: int = 0  # the layers that a GPU takes; 0: as many as fit
    cpu_moe_layers: int = 0  # this many first layers keep their experts on the CPU
    fast_prefill: bool = False
    split_mode: SplitMode | None = None  # None: by layers, and only if one GPU is too small
    tensor_split: tuple[float, ...] = ()  # each device's share of the layers
    threads: int = 0  # 0: one for each physical core that is fast enough to gain
    device_timeout_s: int = 60  # 0: no timeout


@dataclass(frozen=True)
class BatchSettings:
    slots: int = 4
    kv_unified: bool = True  # every slot may use the whole pool
    context_tokens: int = 0  # the size of the KV pool; 0: the model's context, or as much as fits in memory
    batch_tokens: int = 2048  # the most tokens that one step computes
    ubatch_tokens: int = 0  # a second limit on a step, and the smaller one counts; 0: what suits the device


@dataclass(frozen=True)
class CacheSettings:
    kv_format: KvFormat = KvFormat()
    swa_full: bool = False  # sliding-window layers keep every token, in pages
    shifts_kv: bool = False  # --cache-reuse or --context-shift is on, and only layers in pages can be shifted
    cache_ram_mb: int | None = None  # None: derived from the free memory; 0: no RAM tier; -1: no limit
    cache_idle_slots: bool = True  # if not, an idle slot's pages are the last to leave the device
    checkpoints: int = 32  # the most that one sequence keeps
    checkpoint_step_tokens: int = 8192
    checkpoint_ram_mb: int | None = None  # None: derived from the free memory
    slot_save_path: str = ""


@dataclass(frozen=True)
class DiskSettings:
    folder: str = ""  # "": no disk tier
    space_mb: int | None = None  # None: derived from the free space
    min_tokens: int = 512  # a shorter sequence is not saved
    cold_max_tokens: int = 1 << 20  # a longer prompt gets no cold save; 0: none does
    continued_interval_tokens: int = 2048  # rounded up to `boundary_align_tokens`; 0: no continued saves
    boundary_trim_tokens: int = 32
    boundary_align_tokens: int = 2048
    saves_images: bool = False  # if not, a sequence is saved up to its first image


@dataclass(frozen=True)
class DraftSettings:
    drafters: tuple[Drafter, ...] = ()  # n-grams first, and at most one model
    model: str = ""  # a GGUF file, a folder or a hub name
    hf_repo: str = ""
    kv_format: KvFormat = KvFormat()  # a draft model's KV has no exact tail
    max_tokens: int | None = None  # the length of the longest draft; None: what suits each drafter
    min_tokens: int = 0  # a shorter draft is not checked
    min_probability: float = 0.0  # a model's draft ends before a token that it finds less likely
    ngram_match_tokens: int | None = None  # the fewest tokens that must repeat; None: as acceptance suggests
    ngram_draft_tokens: int = 48


class Rank(NamedTuple):
    """What one device runs: some layers in pipeline parallelism, or a shard of each in tensor parallelism."""

    layers: range
    gpu: str = ""  # as CUDA_VISIBLE_DEVICES names it
    switches: tuple[str, ...] = ()  # those with which the kernels passed their check on that GPU
    choices: tuple[tuple[str, Choice], ...] = ()  # what the tuner found there
    shard: int = 0
    shards: int = 1


@dataclass(frozen=True)
class Assignment:
    """What the server works out for a replica while it starts. No flag sets these."""

    ranks: tuple[Rank, ...] = ()
    has_peers: bool = False  # other replicas may read its pages
    host_replicas: int = 1  # the replicas that share this machine's memory and cores
    host_share_bytes: int = 0  # each one's part of the memory that was free before any loaded; 0: not measured yet
    host_models: int = 1  # the models that may be awake on this machine at once
    reserved_bytes: int = 0  # the free memory that the KV pools of other models may still fill
    least_context_tokens: int = 0  # a context that is fitted to the memory is not cut below this


@dataclass(frozen=True)
class RouterSettings:
    models_dir: str = ""
    models_preset: str = ""
    models_max: int = 4  # the most that are awake at once; 0: no limit
    autoloads: bool = True
    sleep_idle_s: int = -1  # -1: never

    @property
    def is_router(self) -> bool:
        """Is true if the server has several models, of which each request names one."""
        return bool(self.models_dir or self.models_preset)


@dataclass(frozen=True)
class HttpSettings:
    hosts: tuple[str, ...] = ("127.0.0.1",)  # addresses, names, and paths of Unix sockets
    allowed_hosts: tuple[str, ...] = ()  # more names for the Host header, with * for any text
    port: int = 8080  # 0: any free port
    api_prefix: str = ""  # it starts with a slash, and does not end with one
    ssl_key_file: str = ""
    ssl_cert_file: str = ""
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    timeout_s: int = 600  # for reading a request, and for a client that stops reading
    ping_interval_s: float = 30  # not above 0: no pings
    drain_timeout_s: int = 0
    cors_origins: tuple[str, ...] = ()
    cors_methods: tuple[str, ...] = ("GET", "POST", "DELETE", "OPTIONS")
    cors_headers: tuple[str, ...] = ("*",)
    cors_credentials: bool = True
    front_ends: int | tuple[str, ...] = 1  # how many share the port, or the nodes that each run one

    @property
    def has_front_ends(self) -> bool:
        """Is true if they are processes of their own. Otherwise the driver is the only front end."""
        return self.front_ends != 1


@dataclass(frozen=True)
class StatusSettings:
    aliases: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    slots_endpoint: bool = True
    metrics_endpoint: bool = False
    web_page: bool = True
    trace_path: str = ""


@dataclass(frozen=True)
class MediaSettings:
    media_path: str = ""  # a folder whose files requests may name
    fetches_images: bool = False
    fetches_private_urls: bool = False


@dataclass(frozen=True)
class ChatSettings:
    parses_chat: bool = True  # if not, reasoning and tool calls stay in a reply's content
    reasoning: bool | None = None  # None: as the template has it
    reasoning_format: ReasoningFormat = "auto"
    reasoning_effort: str = "default"
    reasoning_budget: int = -1  # in tokens; -1: none
    reasoning_budget_message: str = ""
    prefill_assistant: bool = True
    replay_replies: bool = True


@dataclass(frozen=True)
class RequestDefaults(CacheOptions):
    max_tokens: int = -1
    sampling: dict[str, Any] = field(default_factory=dict)  # the fields of `SamplingParams` that were given
    grammar: str = ""  # GBNF, for the requests that bring no constraint
    json_schema: dict[str, Any] | None = None  # a schema for those requests, in place of a grammar
    context_shift: bool = False
    infills_suffix_first: bool = False


@dataclass(frozen=True)
class EmbeddingSettings:
    embeddings: bool = False  # serve embeddings even if the model was not made for them
    pooling: Pooling | None = None  # None: the model's
    embedding_norm: int = 2


@dataclass(frozen=True)
class ClusterSettings:
    ray_address: str = ""  # "": a private Ray
    replicas: int = 1  # 0: as many as there is room for
    token_port: int = 0
    move_rate_mb: int = 500  # the MB a second at which KV is transferred between replicas; 0: it never is
    resume_timeout_s: int = 120
    slot_prompt_similarity: float = 0.1

    @property
    def is_lone(self) -> bool:
        """Is true if the server has one replica, on this machine. The front end then chooses the device."""
        return self.replicas == 1 and not self.ray_address


@dataclass(frozen=True)
class DeviceSettings:
    """The groups that a device actor gets. They say which model to open and how to build its engine."""

    source: SourceSettings = SourceSettings()
    overrides: OverrideSettings = OverrideSettings()
    adapters: AdapterSettings = AdapterSettings()
    template: TemplateSettings = TemplateSettings()
    vision: VisionSettings = VisionSettings()
    hardware: HardwareSettings = HardwareSettings()
    batch: BatchSettings = BatchSettings()
    cache: CacheSettings = CacheSettings()
    disk: DiskSettings = DiskSettings()
    draft: DraftSettings = DraftSettings()
    assigned: Assignment = Assignment()
    verbose: bool = False

    @classmethod
    def of(cls, **options: Any) -> Self:
        return cls().updated(**options)

    def groups(self) -> dict[str, Any]:
        """Returns the groups whose options go by their bare names. The disk's and the drafter's are given whole."""
        return {name: each for name, each in vars(self).items() if is_dataclass(each) and name not in ("disk", "draft")}

    def options(self) -> dict[str, Any]:
        """Returns the value of each name that `updated` takes."""
        return vars(self) | {name: value for group in self.groups().values() for name, value in vars(group).items()}

    def updated(self, **options: Any) -> Self:
        """Returns a copy with these options changed, whichever groups hold them. An unknown name is a TypeError."""
        changed = {
            name: replace(group, **{option: options.pop(option) for option in vars(group).keys() & options})
            for name, group in self.groups().items()
        }
        return replace(self, **changed | options)


@dataclass(frozen=True)
class Settings(DeviceSettings):
    """All the groups. Those that this class adds never leave the front end."""

    http: HttpSettings = HttpSettings()
    status: StatusSettings = StatusSettings()
    media: MediaSettings = MediaSettings()
    chat: ChatSettings = ChatSettings()
    defaults: RequestDefaults = RequestDefaults()
    embedding: EmbeddingSettings = EmbeddingSettings()
    cluster: ClusterSettings = ClusterSettings()
    router: RouterSettings = RouterSettings()
    log_file: str = ""
    stop_on_eof: bool = False  # stop when standard input ends

    def for_device(self) -> DeviceSettings:
        """Returns a device's groups, without the hub's token, which it is given only if it may need to download."""
        own = DeviceSettings(**{each.name: getattr(self, each.name) for each in fields(DeviceSettings)})
        return own.updated(hf_token="", has_peers=not self.cluster.is_lone)


class ModelListing(NamedTuple):
    """One of the models that a server can load."""

    name: str
    settings: Settings
    arguments: tuple[str, ...] = ()  # its preset, as flags
    loads_on_startup: bool = False
    stop_timeout_s: int = 10  # how long its requests may go on after it is told to unload
    source: Literal["preset", "models_dir"] = "preset"
    fault: str = ""  # why it cannot be loaded
