"""Tiny encoders and rerankers as sentence-transformers and llama.cpp's converter save them."""

import json
import re
from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.engine.rig import make_request
from tests.tiny_models import VOCAB_SIZE, write_gguf, write_tiny_model, write_tokenizer
from warmslot.engine.messages import Lease
from warmslot.loading.builder import load_engine, plan_limits
from warmslot.loading.model import open_model
from warmslot.requests import EncoderInput
from warmslot.settings import Settings

CONTEXT, WINDOW = 300, 24
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}


def write_encoder(folder, family, is_reranker=False):
    if family == "gemma3":
        return _write_embedding_gemma(folder)
    positions = CONTEXT + 2 * (family == "xlm-roberta")
    sizes = _SIZES | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": positions, "num_labels": 1}
    config = transformers.AutoConfig.for_model(family, **sizes, type_vocab_size=1 if family == "xlm-roberta" else 2)
    model = (transformers.AutoModelForSequenceClassification if is_reranker else transformers.AutoModel).from_config(
        config
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_gain = "norm" in name.lower() and name.endswith("weight")
        parameter.data = noise / parameter.shape[-1] ** 0.5 if parameter.ndim > 1 else 0.3 * noise + is_gain
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def _write_embedding_gemma(folder):
    write_tiny_model(folder, "gemma3", tied=True, context=CONTEXT, sliding_window=WINDOW)
    config = json.loads((folder / "config.json").read_text()) | {"use_bidirectional_attention": True}
    (folder / "config.json").write_text(json.dumps(config))
    for name, shape in ("2_Dense", (96, 64)), ("3_Dense", (48, 96)):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text('{"activation_function": "torch.nn.modules.linear.Identity"}')
        weight = np.random.default_rng(shape[0]).standard_normal(shape, np.float32)
        save_file({"linear.weight": weight}, folder / name / "model.safetensors")
    return folder


def projected(folder, vector):
    for file in sorted(folder.glob("*_Dense/model.safetensors")):
        vector = load_file(file)["linear.weight"] @ vector
    return vector


def write_encoder_gguf(folder, path, vocabulary=None):
    """`vocabulary` has the tokenizer's keys. Without it, the file gets a vocabulary that only has the right size."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type == "gemma3_text":
        dense = {
            f"dense_{n}.weight": load_file(folder / f"{n}_Dense/model.safetensors")["linear.weight"] for n in (2, 3)
        }
        keys = {"gemma-embedding.attention.sliding_window": WINDOW, "gemma-embedding.attention.causal": False}
        return write_gguf(
            folder, path, "f32", named_as="gemma-embedding", metadata=keys, edit=lambda own: own.update(dense)
        )
    is_nomic, offset = config.model_type == "nomic_bert", 2 * (config.model_type == "xlm-roberta")
    writer = gguf.GGUFWriter(path, "nomic-bert" if is_nomic else "bert")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings - offset)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_causal_attention(False)
    if is_nomic:
        writer.add_rope_freq_base(1000)
    for key, value in (vocabulary or {"model": "bert", "tokens": ["[UNK]", *map(str, range(VOCAB_SIZE - 1))]}).items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH.NOMIC_BERT if is_nomic else gguf.MODEL_ARCH.BERT, config.num_hidden_layers
    )
    for name, values in load_file(folder / "model.safetensors").items():
        name = re.sub(r"^(bert|roberta)\.", "", name)
        if name.startswith("pooler.") or name.endswith("position_ids"):
            continue
        values = values[offset:] if "position_embeddings" in name else values
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight", ".bias")), values.squeeze() if values.size > 1 else values
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_vocabulary(folder, size):
    """Converts a real WordPiece or Unigram tokenizer."""
    import base64

    stored = json.loads((folder / "tokenizer.json").read_text())
    control = {entry["content"] for entry in stored["added_tokens"]}
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = [tokenizer.id_to_token(token) or f"[PAD{token}]" for token in range(size)]
    keys = {"token_type": [3 if text in control else 1 for text in tokens]}
    if stored["model"]["type"] == "WordPiece":
        marked = [
            text if text in control else text[2:] if text.startswith("##") else f"\u2581{text}" for text in tokens
        ]
        return keys | {"model": "bert", "tokens": marked}
    scores = [float(score) for _, score in stored["model"]["vocab"]]
    keys |= {"precompiled_charsmap": list(base64.b64decode(stored["normalizer"]["precompiled_charsmap"]))}
    keys |= {"bos_token_id": 0, "eos_token_id": 2, "add_bos_token": True, "add_eos_token": True}
    return keys | {"model": "t5", "tokens": tokens, "scores": scores + [-1e4] * (size - len(scores))}


def packed(inputs, pooling, second_tokens=0):
    own = tuple(EncoderInput(len(tokens), min(second_tokens, len(tokens))) for tokens in inputs)
    return make_request(
        [token for tokens in inputs for token in tokens], 0, cache_prompt=False, pooling=pooling, inputs=own
    )


def pooled_by_engine(path, *requests, **options):
    """Runs each request alone, and then all together. Returns their numbers, which must be the same both times."""
    model = open_model(settings := Settings.of(model=str(path), **{"threads": 2} | options))
    with closing(load_engine(model.weights, plan_limits(model.weights, settings), settings)) as engine:

        def run(counter, *batch):
            for slot_id, request in enumerate(batch):
                engine.begin(Lease(slot_id, 0, counter), replace(request, id=slot_id))
            outputs = [output for outputs in iter(engine.step, []) for output in outputs]
            return [b"".join(o.embedding for o in outputs if o.request_id == at) for at in range(len(batch))]

        alone = [run(counter, request)[0] for counter, request in enumerate(requests)]
        assert run(len(requests), *requests) == alone
    return [np.frombuffer(data, "<f4") for data in alone]
