"""A folder's tokenizer wraps a text in the tokens that transformers does."""

import pytest
import tokenizers
import transformers
from tokenizers import processors

from tests.models.support import edit_json, load
from tests.tiny_models import CONTROL_TOKENS


@pytest.mark.parametrize("flags", [{}, {"add_bos_token": False, "add_eos_token": False}])
@pytest.mark.parametrize(
    "template",
    [
        "$A <|endoftext|>",  # Qwen3-Embedding's, whose EOS is <|im_end|>
        "<|endoftext|> $A",
        "<|im_start|> <|endoftext|> $A <|im_end|> <|endoftext|>",
        "$A",
    ],
)
def test_the_post_processor_decides_what_wraps_a_text(folder, template, flags):
    encoder = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    wrapping = processors.TemplateProcessing(template, special_tokens=list(zip(CONTROL_TOKENS, range(3), strict=True)))
    encoder.post_processor = processors.Sequence([processors.ByteLevel(), wrapping])
    encoder.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", **flags)
    tokenizer, theirs = load(folder).tokenizer, transformers.AutoTokenizer.from_pretrained(folder)
    for text in ("hello world", ""):
        assert tokenizer.encode(text, add_special=True) == theirs(text).input_ids == encoder.encode(text).ids
    assert (tokenizer.bos_id, tokenizer.eos_id) == (theirs.bos_token_id, theirs.eos_token_id) == (1, 2)
