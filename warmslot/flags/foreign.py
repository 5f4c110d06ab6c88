"""The rest of llama-server's flags, and stand-ins for some of its values. To support a flag, move it to `options`."""

import re

from warmslot.flags.kinds import Ignored, Refused

# Ignoring these changes no reply, and exposes nothing that the user meant to protect.
_IGNORED = {
    "Warmslot always does this its own way": """
        -fa --flash-attn [MODE] $; -cb --cont-batching !-nocb !--no-cont-batching $;
        --warmup !--no-warmup; --perf !--no-perf $; --repack !-nr !--no-repack $; --check-tensors;
        --mlock $; --mmap !--no-mmap $; -dio --direct-io !-ndio !--no-direct-io $DIO;
        -lm --load-mode MODE $; -lzm --lazy-mode MODE $; -fit --fit [MODE] $; -fitt --fit-target MIB $;
        -fitc --fit-ctx N $; --models-memory-margin N $; -bs --backend-sampling $; -dt --defrag-thold N $;
        --kv-cache-reject-different-quant
    """,
    "Warmslot places its own threads": """
        -tb --threads-batch N; --threads-http N $; -C --cpu-mask MASK; -Cr --cpu-range RANGE; --cpu-strict N;
        --prio N; --poll N; -Cb --cpu-mask-batch MASK; -Crb --cpu-range-batch RANGE; --cpu-strict-batch N;
        --prio-batch N; --poll-batch N; --numa TYPE $
    """,
    "a model is placed by --device, -sm, -ts, -ngl and --n-cpu-moe alone": """
        -mg --main-gpu N $; -ot --override-tensor LIST $;
        -ncffn --n-cpu-ffn N $; --moe-cache-mib N $; --moe-cache-cpu-share X $;
        -kvo --kv-offload !-nkvo !--no-kv-offload $; --op-offload !--no-op-offload; --no-host $; --rpc LIST $
    """,
    "drafts run on the model's own device and threads, and their length adapts": """
        -cd --ctx-size-draft N $; --spec-draft-n-ubatch N $;
        --spec-draft-sampling MODE $; --spec-draft-p-split --draft-p-split X $;
        --spec-draft-backend-sampling !--no-spec-draft-backend-sampling $;
        -td --spec-draft-threads --threads-draft N; -tbd --spec-draft-threads-batch --threads-batch-draft N;
        -Cd --spec-draft-cpu-mask --cpu-mask-draft MASK; -Crd --spec-draft-cpu-range --cpu-range-draft RANGE;
        --spec-draft-cpu-strict --cpu-strict-draft N; --spec-draft-prio --prio-draft N;
        --spec-draft-poll --poll-draft N; -Cbd --spec-draft-cpu-mask-batch --cpu-mask-batch-draft MASK;
        --spec-draft-cpu-strict-batch --cpu-strict-batch-draft N; --spec-draft-prio-batch --prio-batch-draft N;
        --spec-draft-poll-batch --poll-batch-draft N; -otd --spec-draft-override-tensor --override-tensor-draft LIST;
        -cmoed --spec-draft-cpu-moe --cpu-moe-draft $; -devd --spec-draft-device --device-draft LIST;
        -ncmoed --spec-draft-n-cpu-moe --spec-draft-ncmoe --n-cpu-moe-draft N $;
        -ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft N $N_GPU_LAYERS_DRAFT;
        --spec-ngram-mod-n-min N; --spec-ngram-mod-n-max N; --spec-ngram-mod-n-match N;
        --spec-ngram-simple-min-hits N;
        --spec-ngram-map-k-size-n N; --spec-ngram-map-k-size-m N; --spec-ngram-map-k-min-hits N;
        --spec-ngram-map-k4v-size-n N; --spec-ngram-map-k4v-size-m N; --spec-ngram-map-k4v-min-hits N;
        --spec-ngram-size-n N; --spec-ngram-size-m N; --spec-ngram-min-hits N;
        -lcs --lookup-cache-static FILE; -lcd --lookup-cache-dynamic FILE
    """,
    "the web page is Warmslot's own": """
        --ui-config --webui-config JSON $;
        --ui-config-file --webui-config-file FILE $; --path PATH $STATIC_PATH;
        --ui-mcp-proxy --webui-mcp-proxy !--no-ui-mcp-proxy !--no-webui-mcp-proxy $; --ui-mcp-proxy-allow-private-urls $
    """,
    "the log is plain text, with more under -v": """
        --log-disable; --log-jsonl !--no-log-jsonl $; --log-colors [MODE] $; --log-prompts-dir PATH;
        -lv --verbosity --log-verbosity N $LOG_VERBOSITY; --log-prefix !--no-log-prefix $;
        --log-timestamps !--no-log-timestamps $; --verbose-prompt
    """,
    "it belongs to a feature that Warmslot lacks": """
        --props $ENDPOINT_PROPS;
        --reuse-port $; --tts-lang CODE; --tts-voice NAME;
        -mmdev --mmproj-device NAME; --mtmd-batch-max-tokens N $;
        --video-fps X $; --video-timestamp-interval N $; --video-ffmpeg-dir PATH $;
        --allow-unauthenticated-tools $; --tools-runtime NAME $
    """,
}

# Dropping one of these would change replies, serve another model or weaken the server's protection.
_REFUSED = {
    "control vectors": "--control-vector FILE; --control-vector-scaled LIST; --control-vector-layer-range START END",
    "slot limits apart from -c and -np": "--kv-unified-per-slot N $",
    "encoders from a URL": "-mmu --mmproj-url URL $",
    "server-wide changes to how prompts and replies are built": """
        -e --escape !--no-escape =on; -r --reverse-prompt TEXT;
        -sp --special; --spec-synth-len X $; --spec-synth-rates LIST $
    """,
    "built-in tools or tunnels": """
        --tools LIST $; -ag --agent !-no-ag !--no-agent $ =off; --mcp-servers-config FILE $; --mcp-servers-json JSON $;
        --connect $ =off; --connect-code CODE $
    """,
    "other ways to name a model than -m and -hf": """
        -mu --model-url URL $; -dr --docker-repo REPO $; --shard --ple LIST $;
        --embd-gemma-default; --fim-qwen-1.5b-default; --fim-qwen-3b-default;
        --fim-qwen-7b-default; --fim-qwen-7b-spec; --fim-qwen-14b-spec; --fim-qwen-30b-default; --gpt-oss-20b-default;
        --gpt-oss-120b-default; --vision-gemma-4b-default; --vision-gemma-12b-default
    """,
    "listings of cached models or completions": "-cl --cache-list; --completion-bash",
}

IGNORED = tuple(Ignored(spec, reason) for reason, specs in _IGNORED.items() for spec in specs.split(";"))
REFUSED = tuple(Refused(spec, lacking) for lacking, specs in _REFUSED.items() for spec in specs.split(";"))
_FINER_KV = ("q4_1", "iq4_nl", "q5_0", "q5_1")
_KV_FLAGS = ("--cache-type-k", "--cache-type-v", "--spec-draft-type-k", "--spec-draft-type-v")
_LAYERS = 256
_EXPERTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_OTHERS = ("attn_q", "attn_qkv", "attn_output", "ffn_up", "ffn_down", "ffn_gate_inp")


def stand_in(long_name: str, text: str) -> tuple[str, str] | None:
    """Returns the flag and the value to use instead, if there are any."""
    if long_name in _KV_FLAGS and text.lower() in _FINER_KV:
        return long_name, "q8_0"
    if long_name == "--override-tensor" and (layers := _expert_layers(text)):
        return ("--cpu-moe", "on") if layers == _LAYERS else ("--n-cpu-moe", str(layers))
    return None


def _expert_layers(override: str) -> int:
    """Returns N if the override sends exactly the experts of the first N layers to the CPU, and otherwise 0."""
    pattern, _, device = override.rpartition("=")
    try:
        search = re.compile(pattern).search
    except re.error:
        return 0
    matched = [[bool(search(f"blk.{layer}.{name}.weight")) for name in _EXPERTS + _OTHERS] for layer in range(_LAYERS)]
    just_experts = [True] * len(_EXPERTS) + [False] * len(_OTHERS)
    layers = matched.count(just_experts)
    return layers if device == "CPU" and not any(map(any, matched[layers:])) else 0
