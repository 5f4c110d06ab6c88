"""Teaches a tiny Qwen3.5, its head and a smaller model a language of a few phrases, so that drafts are accepted."""

import numpy as np
import torch
import transformers

from tests.drafters.torch_head import TorchHead
from tests.tiny_models import write_tiny_model
from tests.tiny_mtp import add_head

PHRASES = np.random.default_rng(0).integers(100, 132, (8, 16))  # a token is in several, so it does not tell the next
STEPS, TEXTS, LENGTH = 100, 3, 128


def text(seed, length):
    """A phrase is followed by the next one more often than by any other, though not half of the time."""
    leaps = np.random.default_rng(seed).choice([1, 1, 1, 1, *range(len(PHRASES))], length)
    return PHRASES[leaps.cumsum() % len(PHRASES)].ravel()[:length].tolist()


def write_trained(target, small, scratch):
    kinds = ["linear_attention", "full_attention"]
    head = TorchHead(add_head(write_tiny_model(target, "qwen3_5", num_hidden_layers=2, layer_types=kinds)), scratch)
    drafter = transformers.AutoModelForCausalLM.from_pretrained(write_tiny_model(small, num_hidden_layers=1))
    for frozen in (head.model.model.embed_tokens, head.model.model.layers[0]):  # a recurrence's gradient is slow
        frozen.requires_grad_(False)
    optimiser = torch.optim.Adam([*head.parameters(), *drafter.parameters()])
    for step in range(STEPS):
        optimiser.param_groups[0]["lr"] = 0.02 * min(step / 10, 1 - step / STEPS)
        tokens = torch.tensor([text(step * TEXTS + index, LENGTH + 1) for index in range(TEXTS)])
        embeddings = head.embed(tokens[:, :-1])
        hidden = head.hidden_states(embeddings)
        first = head(embeddings, hidden[:, :-1])
        second = head(embeddings, torch.cat([hidden[:, :1], first[:, :-1]], 1))  # as deeper in a draft
        logits = [*map(head.model.lm_head, (hidden[:, 1:], first, second)), drafter(tokens[:, :-1]).logits]
        optimiser.zero_grad()
        sum(torch.nn.functional.cross_entropy(each.mT, tokens[:, 1:]) for each in logits).backward()
        optimiser.step()
    head.save(target)
    drafter.save_pretrained(small)
