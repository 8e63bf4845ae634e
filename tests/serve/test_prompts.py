"""A special token that a message spells stays text."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from hub import SMOLLM, available
from served import asking
from stillrun._serve.bundle import Manifest
from stillrun._serve.prompts import Prompts

PIECES = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|", "im_end", "|>", "<", "\n", " ", "system", "{{ 1 }}", "é"]


@pytest.fixture(scope="module")
def pair():
    tokenizer = transformers.AutoTokenizer.from_pretrained(available(SMOLLM))
    manifest = Manifest("chat", "", "float32", template=tokenizer.chat_template)
    return Prompts(manifest, tokenizer.backend_tokenizer.to_str(), 8192), tokenizer


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_only_the_template_gives_special_tokens(pair, content):
    prompts, tokenizer = pair

    def specials(tokens):
        return [token for token in tokens if token in prompts.specials]

    tokens = prompts.of_messages(asking(content))
    assert specials(tokens) == specials(prompts.of_messages(asking("Hi")))
    text = tokenizer.apply_chat_template(asking(content), add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(tokens) == text
    assert prompts.special.search(content) or tokens == tokenizer(text).input_ids


def test_a_template_may_refuse(pair):
    manifest = Manifest("chat", "", "float32", template="{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(ValueError, match="refuses the messages: Roles must alternate"):
        Prompts(manifest, pair[0].text, 99).of_messages(asking("Hi"))
