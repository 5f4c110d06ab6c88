"""The flags that Warmslot acts on. `--help` and docs/reference/flags.md list them in this order."""

from warmslot.flags import values
from warmslot.flags.kinds import Option, option
from warmslot.flags.sampling import SAMPLING, declared
from warmslot.flags.values import choice, integer, number

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
MAX_SLOTS = 256

HISTORY_KEY, RERANK_KEY = "history_variables", "reranks"
"""These keys name no field. The first is merged into the chat template's variables, and the second sets the pooling."""

SECTIONS: dict[str, tuple[Option, ...]] = {}

SECTIONS["Model"] = (
    option("-m --model PATH $", "model", f"GGUF file, folder or hub name (default: {DEFAULT_MODEL})"),
    option("-hf -hfr --hf-repo REPO[:QUANT] $", "hf_repo", "Hugging Face repository to serve"),
    option("-hff --hf-file FILE $", "hf_file", "GGUF file in that repository"),
    option("-hft --hf-token TOKEN", "hf_token", "Hugging Face token (default: HF_TOKEN or the saved login)"),
    option("--offline $", "offline", "use only models that are already downloaded"),
    option("--quantize TYPE $", "quantize", "quantise at load, to q8_0 or q4_0"),
    option("-a --alias NAMES $", "aliases", "model names for the API, comma-separated", repeats=True),
    option("--tags LIST $", "tags", "labels that /v1/models lists", repeats=True),
    option("--chat-template JINJA $", "chat_template", "template in place of the model's, or a built-in one's name"),
    option("--chat-template-file FILE $", "chat_template", "Jinja template from a file", values.template_file),
    option(
        "--chat-template-kwargs JSON $ $LLAMA_CHAT_TEMPLATE_KWARGS",
        "chat_template_kwargs",
        "variables for the chat template, as a JSON object",
        values.json_object,
    ),
)

SECTIONS["Several models and sleep"] = (
    option("--models-dir FOLDER $", "models_dir", "serve every model in this folder, by its name", values.folder),
    option(
        "--models-preset FILE $", "models_preset", "serve the models of this INI file, with their flags", values.path
    ),
    option("--models-max N $", "models_max", "most models that are loaded at once; 0 is any number"),
    option("--models-autoload !--no-models-autoload $", "autoloads", "load the model that a request names"),
    option(
        "--sleep-idle-seconds N $",
        "sleep_idle_s",
        "seconds without a request before a model frees its device; -1 is never",
        values.idle_seconds,
    ),
)

SECTIONS["Adapters"] = (
    option("--lora PATHS", "loras", "LoRA adapters: GGUF files or PEFT folders", values.loras, repeats=True),
    option("--lora-scaled PATH:SCALE,...", "loras", "adapters with their scales", values.scaled_loras, repeats=True),
    option("--lora-init-without-apply", "applies_loras", "start every adapter at the scale 0", values.opposite_switch),
)

SECTIONS["RoPE and metadata"] = (
    option("--rope-scaling TYPE $ROPE_SCALING_TYPE", "rope_scaling", "none, linear or yarn (default: the model's)"),
    option("--rope-scale X $", "rope_scale", "stretch the context by this factor", number(1e-6, 10**6)),
    option("--rope-freq-scale X $", "rope_scale", "stretch it by 1/X; 0 keeps the model's", values.inverse_scale),
    option("--rope-freq-base X $", "rope_freq_base", "base of the frequencies; 0 keeps the model's", values.rope_base),
    option(
        "--yarn-orig-ctx N $",
        "yarn_orig_ctx",
        "context that YaRN stretches; 0 keeps the model's",
        values.unless(0, integer(1, 1 << 30)),
    ),
    option(
        "--yarn-ext-factor X $",
        "yarn_ext_factor",
        "how far fast frequencies stay unscaled, from 0 to 1 (default: -1, which is 1 under YaRN)",
        values.unless(-1, number(0, 1)),
    ),
    option("--yarn-attn-factor X $", "yarn_attn_factor", "factor on cos and sin, except under YaRN", values.yarn_value),
    option(
        "--yarn-beta-slow X $", "yarn_beta_slow", "turns below which a frequency is fully scaled", values.yarn_value
    ),
    option("--yarn-beta-fast X $", "yarn_beta_fast", "turns above which it is not scaled", values.yarn_value),
    option(
        "--override-kv KEY=TYPE:VALUE",
        "override_kv",
        "replace GGUF metadata, comma-separated; TYPE is int, float, bool or str",
        values.metadata,
        repeats=True,
    ),
)

SECTIONS["Chat"] = (
    option(
        "--jinja !--no-jinja $", "jinja", "run the chat template; if off, use the closest built-in one and refuse tools"
    ),
    option(
        "--skip-chat-parsing !--no-skip-chat-parsing $",
        "parses_chat",
        "leave reasoning and tool calls in a reply's content",
        values.opposite_switch,
    ),
    option("-rea --reasoning [MODE] $", "reasoning", "on, off or auto (default: auto)", values.switch_or_auto),
    option(
        "--reasoning-format FORMAT $THINK",
        "reasoning_format",
        "auto or deepseek splits reasoning off, none leaves it in the content, deepseek-legacy does both",
    ),
    option("--reasoning-effort LEVEL $", "reasoning_effort", "level for the template (default: its own)"),
    option(
        "--reasoning-budget N $THINK_BUDGET", "reasoning_budget", "tokens of reasoning (default: {}, any)", integer(-1)
    ),
    option(
        "--reasoning-budget-message TEXT $THINK_BUDGET_MESSAGE",
        "reasoning_budget_message",
        "last words of reasoning that the budget cuts short",
        str,
    ),
    option(
        "--reasoning-preserve !--no-reasoning-preserve $",
        HISTORY_KEY,
        "ask the template to keep the reasoning of earlier turns (default: as the template has it)",
        values.history_variables,
    ),
    option("--prefill-assistant !--no-prefill-assistant $", "prefill_assistant", "continue a final assistant message"),
    option(
        "--replay-replies !--no-replay-replies !--disable-exact-dsml-tool-replay $",
        "replay_replies",
        "render a reply that comes back with its id as it was generated",
    ),
)

SECTIONS["Images"] = (
    option("-mm --mmproj FILE $", "mmproj", "GGUF file with the model's vision encoder", values.path),
    option(
        "--mmproj-auto !--no-mmproj !--no-mmproj-auto $", "uses_vision", "use the encoder that comes with the model"
    ),
    option("--mmproj-offload !--no-mmproj-offload $", "vision_on_gpu", "run the vision encoder on the GPU, if any"),
    option(
        "--image-min-tokens N $", "image_min_tokens", "fewest tokens of an image (default: the model's)", integer(-1)
    ),
    option("--image-max-tokens N $", "image_max_tokens", "most tokens of an image (default: the model's)", integer(-1)),
    option("--media-path FOLDER", "media_path", "allow file:// URLs within this folder", values.folder),
    option("--media-allow-urls $", "fetches_images", "fetch http and https URLs of public hosts"),
    option("--media-allow-private-urls $", "fetches_private_urls", "fetch URLs of private hosts too"),
)

SECTIONS["Constraints, embeddings and infill"] = (
    option("--grammar GBNF", "grammar", "grammar for the requests that bring no constraint", str),
    option("--grammar-file FILE", "grammar", "that grammar, from a file", values.text_file),
    option("-j --json-schema JSON", "json_schema", "JSON schema for those requests", values.json_object),
    option("-jf --json-schema-file FILE", "json_schema", "that schema, from a file", values.json_object_file),
    option(
        "--embedding --embeddings $EMBEDDINGS",
        "embeddings",
        "give embeddings although the model was not made for them; --pooling implies it",
    ),
    option(
        "--pooling TYPE $",
        "pooling",
        "how tokens make an embedding: none, mean, cls, last or rank (default: the model's, else mean)",
    ),
    option(
        "--rerank --reranking $RERANKING",
        RERANK_KEY,
        "serve the model as a reranker, as --pooling rank does",
        values.switch,
    ),
    option("--spm-infill", "infills_suffix_first", "put the suffix before the prefix when infilling"),
    option("--embd-normalize N", "embedding_norm", "p of an embedding's norm; -1 is none", integer(-1)),
)

SECTIONS["Server"] = (
    option("--host LIST $", "hosts", "addresses or .sock paths to listen on (default: {})", values.hosts),
    option("--port PORT $", "port", "port to listen on; 0 takes a free one", integer(0, 65535)),
    option("--api-prefix PATH $", "api_prefix", "serve every route below this path, as in /llm", values.route_prefix),
    option("--ssl-cert-file FILE $", "ssl_cert_file", "serve HTTPS with this PEM certificate", values.path),
    option("--ssl-key-file FILE $", "ssl_key_file", "the certificate's private key, as a PEM file", values.path),
    option("--api-key KEYS $LLAMA_API_KEY $", "api_keys", "required keys, comma-separated", values.keys, repeats=True),
    option("--api-key-file FILE $", "api_keys", "keys, one a line; # starts a comment", values.key_file, repeats=True),
    option(
        "--allowed-hosts LIST $",
        "allowed_hosts",
        "names under which a proxy may reach a server without keys, as in llm.example.com,*.ts.net",
        values.host_names,
        repeats=True,
    ),
    option("-to --timeout N $", "timeout_s", "seconds to wait for a stalled client", integer(1)),
    option("--slots !--no-slots $ENDPOINT_SLOTS", "slots_endpoint", "serve /slots and /overview"),
    option("--metrics $ENDPOINT_METRICS", "metrics_endpoint", "serve /metrics for Prometheus"),
    option("--ui --webui !--no-ui !--no-webui $ $WEBUI", "web_page", "serve the page at /"),
    option(
        "--sse-ping-interval N $",
        "ping_interval_s",
        "seconds of silence in a stream before a ping; -1 is never",
        number(-1),
    ),
    option("--cors-origins LIST $", "cors_origins", "other origins whose pages may call, or * for any"),
    option("--cors-methods LIST $", "cors_methods", "methods they may use (default: {})"),
    option("--cors-headers LIST $", "cors_headers", "headers they may send (default: {})"),
    option("--cors-credentials !--no-cors-credentials $", "cors_credentials", "allow credentials"),
    option("--trace FILE", "trace_path", "append a line of JSON for each event of a request", values.path),
    option("--log-file FILE $", "log_file", "append the log to this file too", values.path),
    option("-v --verbose --log-verbose", "verbose", "log debug messages"),
    option("--stop-on-eof", "stop_on_eof", "stop when standard input ends, as it does when a parent dies"),
)

SECTIONS["Device"] = (
    option(
        "-dev --device NAME $", "device", "auto, cpu (or none), cuda, or as CUDA0,CUDA1 (default: {})", values.device
    ),
    option(
        "-sm --split-mode MODE $",
        "split_mode",
        "layer, tensor (or row), or none (default: layer, if one GPU is too small)",
        values.split_mode,
    ),
    option("-ts --tensor-split LIST $", "tensor_split", "each GPU's share of the layers, as in 3,1", values.shares),
    option(
        "-ngl --gpu-layers --n-gpu-layers N $N_GPU_LAYERS",
        "gpu_layers",
        "how many of the last layers a GPU takes; 0 means the CPU (default: all)",
        values.gpu_layers,
    ),
    option("-cmoe --cpu-moe $", "cpu_moe_layers", "keep all experts on the CPU", values.all_or_none),
    option("-ncmoe --n-cpu-moe N $", "cpu_moe_layers", "keep the experts of the first N layers on the CPU"),
    option("--fast-prefill $", "fast_prefill", "read prompts with torch's kernels on a GPU; not exact"),
)

SECTIONS["Cluster"] = (
    option(
        "--front-ends N $",
        "front_ends",
        "processes that serve HTTP, or the cluster's nodes that each run one (default: {})",
        values.front_ends,
    ),
    option("--ray-address HOST:PORT $", "ray_address", "serve on this Ray cluster, or auto", values.ray_address),
    option("--replicas N $", "replicas", "copies of the model, or auto for one a GPU", values.replicas),
    option("--token-port PORT $", "token_port", "port that devices call (default: any)", integer(0, 65535)),
    option(
        "--move-rate MB $", "move_rate_mb", "megabytes a second at which KV moves between replicas; 0 never moves it"
    ),
    option(
        "--device-timeout N $",
        "device_timeout_s",
        "seconds of silence before a device is replaced, or a quarter for other actors; 0 is never",
    ),
    option("--resume-timeout N $", "resume_timeout_s", "seconds that requests wait for a replica to come back"),
    option(
        "--drain-timeout N $",
        "drain_timeout_s",
        "seconds that open requests get to finish on a stop (default: {}, or in a Ray job what Ray allows)",
    ),
)

SECTIONS["Slots and speed"] = (
    option(
        "-np --parallel N $N_PARALLEL", "slots", "slots (default: -1, which is {}, unified)", integer(-1, MAX_SLOTS)
    ),
    option(
        "-c --ctx-size N $",
        "context_tokens",
        "tokens in the KV pool (default: {}, the model's context or as much as fits in memory)",
    ),
    option(
        "-kvu --kv-unified !-no-kvu !--no-kv-unified $",
        "kv_unified",
        "let each slot use the whole pool, not an equal share (default: on unless -np is given)",
    ),
    option("-n --predict --n-predict N $N_PREDICT", "max_tokens", "tokens in a reply (default: {}, any)", integer(-2)),
    option("-b --batch-size N $BATCH", "batch_tokens", "most tokens in one step", integer(1)),
    option(
        "-ub --ubatch-size N $UBATCH",
        "ubatch_tokens",
        "the same; the smaller one counts (default: 512, or 2048 on a GPU)",
        integer(1),
    ),
    option("-t --threads N $", "threads", "compute threads (default: -1, one a fast physical core)", values.threads),
    option(
        "-sps --slot-prompt-similarity SHARE",
        "slot_prompt_similarity",
        "share of a prompt that a slot must hold to be preferred; 0 is off",
        number(0, 1),
    ),
)

SECTIONS["Cache"] = (
    declared("cache_prompt"),
    option(
        "-cram --cache-ram MIB $",
        "cache_ram_mb",
        "RAM for pages that leave the KV pool; 0 is none, -1 no limit (default: from the free memory)",
        integer(-1),
    ),
    option(
        "--cache-idle-slots !--no-cache-idle-slots $",
        "cache_idle_slots",
        "let an idle slot's pages leave the pool like any others, not last",
    ),
    option(
        "-ctxcp --ctx-checkpoints --swa-checkpoints N $",
        "checkpoints",
        "most checkpoints of one sequence, for models that need them",
    ),
    option(
        "-cms --checkpoint-min-step -cpent --checkpoint-every-n-tokens N"
        " $CHECKPOINT_MIN_SPACING_NT $CHECKPOINT_EVERY_NT",
        "checkpoint_step_tokens",
        "tokens between the checkpoints that are taken at intervals",
        integer(-1),
    ),
    option("--checkpoint-ram MIB $", "checkpoint_ram_mb", "RAM for all checkpoints (default: from the free memory)"),
    option("--swa-full $", "swa_full", "let window layers keep every token, so that they need no checkpoints"),
    option("--slot-save-path FOLDER $", "slot_save_path", "allow POST /slots/ID, with its files here", values.folder),
    declared("cache_reuse"),
    option(
        "--context-shift !--no-context-shift $",
        "context_shift",
        "drop old tokens when a reply fills the context; not exact",
    ),
    declared("keep_tokens"),
)

_draft_kv_type = choice("f16", "bf16", "q8_0", "q4_0")

SECTIONS["KV types"] = (
    option("-ctk --cache-type-k TYPE $", "kv_format.keys", "f16, bf16, q8_0, q4_0 or kvarn2 to kvarn8 (default: {})"),
    option("-ctv --cache-type-v TYPE $", "kv_format.values", "type of the values, as in -ctk"),
    option(
        "--kv-tail-tokens N $",
        "kv_format.tail_tokens",
        "newest tokens that stay exact; auto is 1024 (default: {}, or 128 with KVarN)",
        values.tail_tokens,
    ),
    option("--kv-tail-type TYPE $", "kv_format.tail_type", "f16 or bf16 (default: bf16, f16 with KVarN)"),
)

SECTIONS["Speculation"] = (
    option(
        "--spec-type LIST $",
        "draft.drafters",
        "ngram-simple, draft-simple or draft-mtp, or n-grams and one of the others (default: none)",
        values.drafters,
        repeats=True,
    ),
    option("--spec-default", "draft.drafters", "the same as ngram-simple", values.default_drafters, repeats=True),
    option(
        "-md --spec-draft-model --model-draft FILE $", "draft.model", "drafting model, MTP head or assistant, as in -m"
    ),
    option(
        "-hfd -hfrd --spec-draft-hf --hf-repo-draft REPO $SPEC_DRAFT_HF_REPO", "draft.hf_repo", "draft model, as in -hf"
    ),
    option(
        "--spec-draft-n-max --draft --draft-n --draft-max N $ $DRAFT_MAX",
        "draft.max_tokens",
        "most tokens in a draft (default: 3 from an MTP head, 8 from a model)",
    ),
    option(
        "--spec-draft-n-min --draft-min --draft-n-min N $ $DRAFT_MIN", "draft.min_tokens", "fewest tokens in a draft"
    ),
    option(
        "--spec-draft-p-min --draft-p-min X $",
        "draft.min_probability",
        "end a model's draft at a token that it finds less likely",
        number(0, 1),
    ),
    option(
        "-ctkd --spec-draft-type-k --cache-type-k-draft TYPE $SPEC_DRAFT_CACHE_TYPE_K",
        "draft.kv_format.keys",
        "type of a draft model's keys: f16, bf16, q8_0 or q4_0 (default: {})",
        _draft_kv_type,
    ),
    option(
        "-ctvd --spec-draft-type-v --cache-type-v-draft TYPE $SPEC_DRAFT_CACHE_TYPE_V",
        "draft.kv_format.values",
        "type of a draft model's values",
        _draft_kv_type,
    ),
    option(
        "--spec-ngram-simple-size-n N",
        "draft.ngram_match_tokens",
        "fewest tokens that must repeat for an n-gram draft (default: as acceptance suggests)",
        integer(1, 1024),
    ),
    option("--spec-ngram-simple-size-m N", "draft.ngram_draft_tokens", "most tokens in an n-gram draft", integer(1)),
)

# These flags have the names that ds4 gives them.
SECTIONS["Disk cache"] = (
    option("--kv-disk-dir FOLDER $", "disk.folder", "keep pages on disk too, in this folder", values.future_folder),
    option("--kv-disk-space-mb MIB $", "disk.space_mb", "disk budget (default: from the free space)", integer(1)),
    option("--kv-cache-min-tokens N $", "disk.min_tokens", "save no shorter sequence"),
    option("--kv-cache-cold-max-tokens N $", "disk.cold_max_tokens", "longest prompt for a cold save; 0 is off"),
    option(
        "--kv-cache-continued-interval-tokens N $",
        "disk.continued_interval_tokens",
        "save again each time a sequence grows by this much; 0 is off",
    ),
    option(
        "--kv-cache-boundary-trim-tokens N $",
        "disk.boundary_trim_tokens",
        "leave this much of a prompt's end out of a cold save that has no anchor",
    ),
    option(
        "--kv-cache-boundary-align-tokens N $",
        "disk.boundary_align_tokens",
        "round that save down, and the interval up, to a multiple of this; 0 is off",
        values.alignment,
    ),
    option("--kv-cache-images $", "disk.saves_images", "save past a conversation's first image too"),
)

SECTIONS["Sampling"] = SAMPLING

OPTIONS = tuple(each for section in SECTIONS.values() for each in section)
