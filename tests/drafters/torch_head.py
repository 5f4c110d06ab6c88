"""Qwen3.5's MTP head in torch. transformers has none, but it has the block, as a model of one layer."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear

_OWN = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden")


class TorchHead(torch.nn.Module):
    """With its model, from a folder of `add_head`."""

    def __init__(self, folder, scratch):
        super().__init__()
        transformers.logging.set_verbosity_error()  # it would list the tensors that the model leaves
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        stored = load_file(folder / "model.safetensors")
        self.own = torch.nn.ParameterDict({name: stored.pop(f"mtp.{name}.weight") for name in _OWN})
        block = {name.replace("mtp.", "model."): values for name, values in stored.items() if name.startswith("mtp.")}
        config = json.loads((folder / "config.json").read_text())
        config |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        (scratch / "config.json").write_text(json.dumps(config))
        save_file(block, scratch / "model.safetensors")
        self.block = transformers.AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.float32).model

    def hidden_states(self, embeddings, coordinates=None):
        """The model's, after its last norm, and a row of zeros before them."""
        states = self.model.model(inputs_embeds=embeddings, position_ids=coordinates, use_cache=False)
        return torch.nn.functional.pad(states.last_hidden_state, (0, 0, 1, 0))

    def forward(self, embeddings, hidden, coordinates=None):
        """Each row has a token's embedding, and the hidden state after the token before."""

        def norm(x, name):
            return (
                x * (x.square().mean(-1, keepdim=True) + self.model.config.rms_norm_eps).rsqrt() * (1 + self.own[name])
            )

        joined = torch.cat([norm(embeddings, "pre_fc_norm_embedding"), norm(hidden, "pre_fc_norm_hidden")], -1)
        states = self.block(inputs_embeds=linear(joined, self.own["fc"]), position_ids=coordinates, use_cache=False)
        return states.last_hidden_state

    def embed(self, tokens):
        return self.model.model.embed_tokens(torch.as_tensor(tokens))

    def save(self, folder):
        """Of a dense model, whose tensors transformers keeps as they are stored."""
        tensors = self.model.state_dict() | {f"mtp.{name}.weight": values for name, values in self.own.items()}
        tensors |= {f"mtp.{name}": values for name, values in self.block.state_dict().items() if "embed_" not in name}
        save_file({name: values.detach() for name, values in tensors.items()}, folder / "model.safetensors")
