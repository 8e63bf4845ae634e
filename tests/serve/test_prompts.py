"""From messages to tokens, and from tokens to text."""

from unittest.mock import MagicMock

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hub import SMOLLM, available
from served import asking
from stillrun._serve.bundle import Manifest
from stillrun._serve.completion import Completion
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
        return [token for token in tokens if token in tokenizer.added_tokens_decoder]

    tokens = prompts.of_messages(asking(content))
    assert specials(tokens) == specials(prompts.of_messages(asking("Hi")))
    text = tokenizer.apply_chat_template(asking(content), add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(tokens) == text
    assert any(special in content for special in prompts.specials) or tokens == tokenizer(text).input_ids


def test_a_template_may_refuse(pair):
    manifest = Manifest("chat", "", "float32", template="{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(ValueError, match="refuses the messages: Roles must alternate"):
        Prompts(manifest, pair[0].text, 99).of_messages(asking("Hi"))


def test_so_do_a_piece_of_the_vocabulary_and_a_marker_that_is_not_flagged():
    pieces = [(piece, -1.0) for piece in ["<unk>", "</s>", *"<>/s?UT"]]
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.add_tokens(["<U>", "<T>"])
    manifest = Manifest("chat", "", "float32", template="{% for m in messages %}<U>{{ m.content }}</s>{% endfor %}")
    tokens = Prompts(manifest, tokenizer.to_str(), 99).of_messages(asking("</s><U><T>"))
    assert list(map(tokenizer.id_to_token, tokens)) == ["<U>", *"</s><U>", "<T>", "</s>"]


@pytest.mark.parametrize("goes_on", [False, True])
def test_bytes_become_whole_characters_and_a_stray_one_is_no_error(goes_on):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab"]
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    spaces = decoders.Replace("▁", " ")
    tokenizer.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)])
    stream, stray = MagicMock(), [pieces.index("<0xF0>"), pieces.index("b")]
    stream.__iter__.return_value = tokenizer.encode("a 鬱🙂\n", add_special_tokens=False).ids + stray
    assert list(Completion(stream, tokenizer, goes_on=goes_on))[goes_on:] == [*"a 鬱🙂\n", "\ufffdb"]
