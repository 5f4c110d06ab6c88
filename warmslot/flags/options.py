"""The flags that Warmslot acts on. `--help` and docs/reference/flags.md list them in this order."""

from typing import get_args

from warmslot.flags import values
from warmslot.flags.kinds import Option
from warmslot.flags.sampling import SAMPLING
from warmslot.flags.values import choice, comma_list, filled, integer, number, switch
from warmslot.kernels.kv_format import FloatType, KvType
from warmslot.settings import ReasoningFormat

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_SLOTS = 256

HISTORY_KEY = "history_variables"
"""This is the only key that names no field. Its value is merged into the chat template's variables."""

_MODEL = (
    Option("-m --model PATH $", "model", filled, f"GGUF file, folder or hub name (default: {DEFAULT_MODEL})"),
    Option("-hf -hfr --hf-repo REPO[:QUANT] $", "hf_repo", filled, "Hugging Face repository to serve"),
    Option("-hff --hf-file FILE $", "hf_file", filled, "GGUF file in that repository"),
    Option("-hft --hf-token TOKEN", "hf_token", filled, "Hugging Face token (default: HF_TOKEN or the saved login)"),
    Option("--offline $", "offline", switch, "use only models that are already downloaded"),
    Option("--quantize TYPE $", "quantize", choice("q8_0", "q4_0"), "quantise at load, to q8_0 or q4_0"),
    Option("-a --alias NAMES $", "aliases", comma_list, "model names for the API, comma-separated", repeats=True),
    Option("--tags LIST $", "tags", comma_list, "labels that /v1/models lists", repeats=True),
    Option(
        "--chat-template JINJA $", "chat_template", filled, "template in place of the model's, or a built-in one's name"
    ),
    Option("--chat-template-file FILE $", "chat_template", values.template_file, "Jinja template from a file"),
    Option(
        "--chat-template-kwargs JSON $ $LLAMA_CHAT_TEMPLATE_KWARGS",
        "chat_template_kwargs",
        values.json_object,
        "variables for the chat template, as a JSON object",
    ),
)

_CHAT = (
    Option(
        "--jinja !--no-jinja $",
        "jinja",
        switch,
        "run the chat template; if off, use the closest built-in one and refuse tools",
    ),
    Option(
        "--skip-chat-parsing !--no-skip-chat-parsing $",
        "parses_chat",
        values.opposite_switch,
        "leave reasoning and tool calls in a reply's content",
    ),
    Option("-rea --reasoning [MODE] $", "reasoning", values.switch_or_auto, "on, off or auto (default: auto)"),
    Option(
        "--reasoning-format FORMAT $THINK",
        "reasoning_format",
        choice(*get_args(ReasoningFormat)),
        "auto or deepseek splits reasoning off, none leaves it in the content, deepseek-legacy does both",
    ),
    Option("--reasoning-effort LEVEL $", "reasoning_effort", filled, "level for the template (default: its own)"),
    Option(
        "--reasoning-budget N $THINK_BUDGET", "reasoning_budget", integer(-1), "tokens of reasoning (default: {}, any)"
    ),
    Option(
        "--reasoning-budget-message TEXT $THINK_BUDGET_MESSAGE",
        "reasoning_budget_message",
        str,
        "last words of reasoning that the budget cuts short",
    ),
    Option(
        "--reasoning-preserve !--no-reasoning-preserve $",
        HISTORY_KEY,
        values.history_variables,
        "ask the template to keep the reasoning of earlier turns (default: as the template has it)",
    ),
    Option(
        "--prefill-assistant !--no-prefill-assistant $",
        "prefill_assistant",
        switch,
        "continue a final assistant message",
    ),
    Option(
        "--replay-replies !--no-replay-replies !--disable-exact-dsml-tool-replay $",
        "replay_replies",
        switch,
        "render a reply that comes back with its id as it was generated",
    ),
)

_IMAGES = (
    Option("-mm --mmproj FILE $", "mmproj", values.path, "GGUF file with the model's vision encoder"),
    Option(
        "--mmproj-auto !--no-mmproj !--no-mmproj-auto $",
        "uses_vision",
        switch,
        "use the encoder that comes with the model",
    ),
    Option(
        "--mmproj-offload !--no-mmproj-offload $", "vision_on_gpu", switch, "run the vision encoder on the GPU, if any"
    ),
    Option(
        "--image-min-tokens N $", "image_min_tokens", integer(-1), "fewest tokens of an image (default: the model's)"
    ),
    Option("--image-max-tokens N $", "image_max_tokens", integer(-1), "most tokens of an image (default: the model's)"),
    Option("--media-path FOLDER", "media_path", values.folder, "allow file:// URLs within this folder"),
    Option("--media-allow-urls $", "fetches_images", switch, "fetch http and https URLs of public hosts"),
    Option("--media-allow-private-urls $", "fetches_private_urls", switch, "fetch URLs of private hosts too"),
)

_OUTPUT = (
    Option("--grammar GBNF", "grammar", str, "grammar for the requests that bring no constraint"),
    Option("--grammar-file FILE", "grammar", values.text_file, "that grammar, from a file"),
    Option("-j --json-schema JSON", "json_schema", values.json_object, "JSON schema for those requests"),
    Option("-jf --json-schema-file FILE", "json_schema", values.json_object_file, "that schema, from a file"),
    Option(
        "--embedding --embeddings $EMBEDDINGS",
        "embeddings",
        switch,
        "give embeddings although the model was not made for them; --pooling implies it",
    ),
    Option(
        "--pooling TYPE $",
        "pooling",
        choice("none", "mean", "cls", "last"),
        "how tokens make an embedding: none, mean, cls or last (default: the model's, else mean)",
    ),
    Option("--embd-normalize N", "embedding_norm", integer(-1), "p of an embedding's norm; -1 is none"),
)

_SERVER = (
    Option("--host LIST $", "hosts", values.hosts, "addresses or .sock paths to listen on (default: {})"),
    Option("--port PORT $", "port", integer(0, 65535), "port to listen on; 0 takes a free one"),
    Option("--api-key KEYS $LLAMA_API_KEY $", "api_keys", values.keys, "required keys, comma-separated", repeats=True),
    Option("--api-key-file FILE $", "api_keys", values.key_file, "keys, one a line; # starts a comment", repeats=True),
    Option(
        "--allowed-hosts LIST $",
        "allowed_hosts",
        values.host_names,
        "names under which a proxy may reach a server without keys, as in llm.example.com,*.ts.net",
        repeats=True,
    ),
    Option("-to --timeout N $", "timeout_s", integer(1), "seconds to wait for a stalled client"),
    Option("--slots !--no-slots $ENDPOINT_SLOTS", "slots_endpoint", switch, "serve /slots and /overview"),
    Option("--metrics $ENDPOINT_METRICS", "metrics_endpoint", switch, "serve /metrics for Prometheus"),
    Option("--ui --webui !--no-ui !--no-webui $ $WEBUI", "web_page", switch, "serve the page at /"),
    Option(
        "--sse-ping-interval N $",
        "ping_interval_s",
        number(-1),
        "seconds of silence in a stream before a ping; -1 is never",
    ),
    Option("--cors-origins LIST $", "cors_origins", comma_list, "other origins whose pages may call, or * for any"),
    Option("--cors-methods LIST $", "cors_methods", comma_list, "methods they may use (default: {})"),
    Option("--cors-headers LIST $", "cors_headers", comma_list, "headers they may send (default: {})"),
    Option("--cors-credentials !--no-cors-credentials $", "cors_credentials", switch, "allow credentials"),
    Option("--trace FILE", "trace_path", values.path, "append a line of JSON for each event of a request"),
    Option("-v --verbose --log-verbose", "verbose", switch, "log debug messages"),
    Option("--stop-on-eof", "stop_on_eof", switch, "stop when standard input ends, as it does when a parent dies"),
)

_DEVICE = (
    Option(
        "-dev --device NAME $", "device", values.device, "auto, cpu (or none), cuda, or as CUDA0,CUDA1 (default: {})"
    ),
    Option(
        "-sm --split-mode MODE $",
        "splits_layers",
        values.split_mode,
        "layer splits a model over the GPUs, and none never does (default: if one is too small)",
    ),
    Option("-ts --tensor-split LIST $", "tensor_split", values.shares, "each GPU's share of the layers, as in 3,1"),
    Option(
        "-ngl --gpu-layers --n-gpu-layers N $N_GPU_LAYERS",
        "gpu_layers",
        values.gpu_layers,
        "how many of the last layers a GPU takes; 0 means the CPU (default: all)",
    ),
    Option("-cmoe --cpu-moe $", "cpu_moe_layers", values.all_or_none, "keep all experts on the CPU"),
    Option("-ncmoe --n-cpu-moe N $", "cpu_moe_layers", integer(0), "keep the experts of the first N layers on the CPU"),
    Option("--fast-prefill $", "fast_prefill", switch, "read prompts with torch's kernels on a GPU; not exact"),
)

_CLUSTER = (
    Option("--ray-address HOST:PORT $", "ray_address", values.ray_address, "serve on this Ray cluster, or auto"),
    Option("--replicas N $", "replicas", values.replicas, "copies of the model, or auto for one a GPU"),
    Option("--token-port PORT $", "token_port", integer(0, 65535), "port that devices call (default: any)"),
    Option(
        "--move-rate MB $",
        "move_rate_mb",
        integer(0),
        "megabytes a second at which KV moves between replicas; 0 never moves it",
    ),
    Option(
        "--device-timeout N $",
        "device_timeout_s",
        integer(0),
        "seconds of silence before a device is replaced, or a quarter for other actors; 0 is never",
    ),
    Option(
        "--resume-timeout N $", "resume_timeout_s", integer(0), "seconds that requests wait for a replica to come back"
    ),
    Option(
        "--drain-timeout N $",
        "drain_timeout_s",
        integer(0),
        "seconds that open requests get to finish on a stop (default: {}, or in a Ray job what Ray allows)",
    ),
)

_SLOTS = (
    Option(
        "-np --parallel N $N_PARALLEL", "slots", integer(-1, MAX_SLOTS), "slots (default: -1, which is {}, unified)"
    ),
    Option(
        "-c --ctx-size N $",
        "context_tokens",
        integer(0),
        "tokens in the KV pool (default: {}, the model's context or as much as fits in memory)",
    ),
    Option(
        "-kvu --kv-unified !-no-kvu !--no-kv-unified $",
        "kv_unified",
        switch,
        "let each slot use the whole pool, not an equal share (default: on unless -np is given)",
    ),
    Option("-n --predict --n-predict N $N_PREDICT", "max_tokens", integer(-2), "tokens in a reply (default: {}, any)"),
    Option("-b --batch-size N $BATCH", "batch_tokens", integer(1), "most tokens in one step"),
    Option(
        "-ub --ubatch-size N $UBATCH",
        "ubatch_tokens",
        integer(1),
        "the same; the smaller one counts (default: 512, or 2048 on a GPU)",
    ),
    Option("-t --threads N $", "threads", values.threads, "compute threads (default: -1, one a physical core)"),
    Option(
        "-sps --slot-prompt-similarity SHARE",
        "slot_prompt_similarity",
        number(0, 1),
        "share of a prompt that a slot must hold to be preferred; 0 is off",
    ),
)

_CACHE = (
    Option("--cache-prompt !--no-cache-prompt $", "cache_prompt", switch, "reuse cached prefixes"),
    Option(
        "-cram --cache-ram MIB $",
        "cache_ram_mb",
        integer(-1),
        "RAM for pages that leave the KV pool; 0 is none, -1 no limit (default: from the free memory)",
    ),
    Option(
        "--cache-idle-slots !--no-cache-idle-slots $",
        "cache_idle_slots",
        switch,
        "let an idle slot's pages leave the pool like any others, not last",
    ),
    Option(
        "-ctxcp --ctx-checkpoints --swa-checkpoints N $",
        "checkpoints",
        integer(0),
        "most checkpoints of one sequence, for models that need them",
    ),
    Option(
        "-cms --checkpoint-min-step -cpent --checkpoint-every-n-tokens N"
        " $CHECKPOINT_MIN_SPACING_NT $CHECKPOINT_EVERY_NT",
        "checkpoint_step_tokens",
        integer(-1),
        "tokens between the checkpoints that are taken at intervals",
    ),
    Option(
        "--checkpoint-ram MIB $",
        "checkpoint_ram_mb",
        integer(0),
        "RAM for all checkpoints (default: from the free memory)",
    ),
    Option("--swa-full $", "swa_full", switch, "let window layers keep every token, so that they need no checkpoints"),
    Option("--slot-save-path FOLDER $", "slot_save_path", values.folder, "allow POST /slots/ID, with its files here"),
    Option(
        "--cache-reuse N $",
        "cache_reuse",
        integer(0),
        "shift runs of N or more tokens into place after an edit; not exact (default: {}, off)",
    ),
    Option(
        "--context-shift !--no-context-shift $",
        "context_shift",
        switch,
        "drop old tokens when a reply fills the context; not exact",
    ),
    Option("--keep N", "keep_tokens", integer(-1), "first tokens that a shift keeps; -1 is the whole prompt"),
)

_kv_type = choice(*get_args(KvType))
_draft_kv_type = choice("f16", "bf16", "q8_0", "q4_0")

_KV_FORMAT = (
    Option(
        "-ctk --cache-type-k TYPE $",
        "kv_format.keys",
        _kv_type,
        "f16, bf16, q8_0, q4_0 or kvarn2 to kvarn8 (default: {})",
    ),
    Option("-ctv --cache-type-v TYPE $", "kv_format.values", _kv_type, "type of the values, as in -ctk"),
    Option(
        "--kv-tail-tokens N $",
        "kv_format.tail_tokens",
        values.tail_tokens,
        "newest tokens that stay exact; auto is 1024 (default: {}, or 128 with KVarN)",
    ),
    Option(
        "--kv-tail-type TYPE $",
        "kv_format.tail_type",
        choice(*get_args(FloatType)),
        "f16 or bf16 (default: bf16, f16 with KVarN)",
    ),
)

_DRAFT = (
    Option(
        "--spec-type LIST $",
        "draft.drafters",
        values.drafters,
        "ngram-simple, draft-simple or draft-mtp, or n-grams and one of the others (default: none)",
        repeats=True,
    ),
    Option("--spec-default", "draft.drafters", values.default_drafters, "the same as ngram-simple", repeats=True),
    Option("-md --spec-draft-model --model-draft FILE $", "draft.model", filled, "smaller model that drafts, as in -m"),
    Option(
        "-hfd -hfrd --spec-draft-hf --hf-repo-draft REPO $SPEC_DRAFT_HF_REPO",
        "draft.hf_repo",
        filled,
        "draft model, as in -hf",
    ),
    Option(
        "--spec-draft-n-max --draft --draft-n --draft-max N $ $DRAFT_MAX",
        "draft.max_tokens",
        integer(0),
        "most tokens in a draft (default: 3 from an MTP head, 8 from a model)",
    ),
    Option(
        "--spec-draft-n-min --draft-min --draft-n-min N $ $DRAFT_MIN",
        "draft.min_tokens",
        integer(0),
        "fewest tokens in a draft",
    ),
    Option(
        "--spec-draft-p-min --draft-p-min X $",
        "draft.min_probability",
        number(0, 1),
        "end a model's draft at a token that it finds less likely",
    ),
    Option(
        "-ctkd --spec-draft-type-k --cache-type-k-draft TYPE $SPEC_DRAFT_CACHE_TYPE_K",
        "draft.kv_format.keys",
        _draft_kv_type,
        "type of a draft model's keys: f16, bf16, q8_0 or q4_0 (default: {})",
    ),
    Option(
        "-ctvd --spec-draft-type-v --cache-type-v-draft TYPE $SPEC_DRAFT_CACHE_TYPE_V",
        "draft.kv_format.values",
        _draft_kv_type,
        "type of a draft model's values",
    ),
    Option(
        "--spec-ngram-simple-size-n N",
        "draft.ngram_match_tokens",
        integer(1, 1024),
        "fewest tokens that must repeat for an n-gram draft (default: as acceptance suggests)",
    ),
    Option("--spec-ngram-simple-size-m N", "draft.ngram_draft_tokens", integer(1), "most tokens in an n-gram draft"),
)

# These flags have the names that ds4 gives them.
_DISK = (
    Option("--kv-disk-dir FOLDER $", "disk.folder", values.future_folder, "keep pages on disk too, in this folder"),
    Option("--kv-disk-space-mb MIB $", "disk.space_mb", integer(1), "disk budget (default: from the free space)"),
    Option("--kv-cache-min-tokens N $", "disk.min_tokens", integer(0), "save no shorter sequence"),
    Option(
        "--kv-cache-cold-max-tokens N $", "disk.cold_max_tokens", integer(0), "longest prompt for a cold save; 0 is off"
    ),
    Option(
        "--kv-cache-continued-interval-tokens N $",
        "disk.continued_interval_tokens",
        integer(0),
        "save again each time a sequence grows by this much; 0 is off",
    ),
    Option(
        "--kv-cache-boundary-trim-tokens N $",
        "disk.boundary_trim_tokens",
        integer(0),
        "leave this much of a prompt's end out of a cold save that has no anchor",
    ),
    Option(
        "--kv-cache-boundary-align-tokens N $",
        "disk.boundary_align_tokens",
        values.alignment,
        "round that save down, and the interval up, to a multiple of this; 0 is off",
    ),
    Option("--kv-cache-images $", "disk.saves_images", switch, "save past a conversation's first image too"),
)

SECTIONS = {
    "Model": _MODEL,
    "Chat": _CHAT,
    "Images": _IMAGES,
    "Constraints and embeddings": _OUTPUT,
    "Server": _SERVER,
    "Device": _DEVICE,
    "Cluster": _CLUSTER,
    "Slots and speed": _SLOTS,
    "Cache": _CACHE,
    "KV types": _KV_FORMAT,
    "Speculation": _DRAFT,
    "Disk cache": _DISK,
    "Sampling": SAMPLING,
}
OPTIONS = tuple(option for section in SECTIONS.values() for option in section)
