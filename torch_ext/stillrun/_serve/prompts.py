"""Turns a conversation or a text into the tokens of a prompt."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Tokenizer

from stillrun._serve.bundle import Manifest


class Prompts:
    def __init__(self, manifest: Manifest, tokenizer: str, context: int) -> None:
        self.text, self.context = tokenizer, context
        self.tokenizer = self.new_tokenizer()
        self.template = manifest.template and environment().from_string(manifest.template, manifest.special_tokens)
        self.specials = {i: token for i, token in self.tokenizer.get_added_tokens_decoder().items() if token.special}
        longest_first = sorted((token.content for token in self.specials.values()), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.mark = secrets.token_hex(16)

    def new_tokenizer(self) -> Any:
        tokenizer = Tokenizer.from_str(self.text)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def of_text(self, text: str) -> list[int]:
        """Whoever writes a whole prompt means the special tokens that it spells."""
        return self.encode(self.tokenizer, text, True)

    def of_messages(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Only the template's special tokens count. One that a message spells stays text."""
        guarded = [{key: self.broken_up(value) for key, value in message.items()} for message in messages]
        text = self.render(guarded)
        if self.mark not in text:
            return self.encode(self.tokenizer, text, False)
        tokenizer, originals = self.literal_tokenizer
        text = self.special.sub(lambda found: self.alias(found[0]), text).replace(self.mark, "")
        return [originals.get(token, token) for token in self.encode(tokenizer, text, False)]

    def broken_up(self, text: str) -> str:
        """With the mark after the first character of each special token, also where two overlap."""
        return re.sub(f"(?s)(?={self.special.pattern}).", lambda first: first[0] + self.mark, text)

    def alias(self, special: str) -> str:
        return f"{self.mark[::-1]}{special.encode().hex()};"

    @cached_property
    def literal_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """It takes each special token for text, and knows it by its alias. Also gives the tokens for the aliases."""
        tokenizer, aliases = self.new_tokenizer(), {self.alias(x.content): i for i, x in self.specials.items()}
        tokenizer.encode_special_tokens = True
        flags = (
            {name: getattr(x, name) for name in ("lstrip", "rstrip", "normalized")} for x in self.specials.values()
        )
        tokenizer.add_tokens([AddedToken(alias, **own) for alias, own in zip(aliases, flags, strict=True)])
        return tokenizer, {tokenizer.token_to_id(alias): token for alias, token in aliases.items()}

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        if not self.template:
            raise ValueError("stillrun: the model has no chat template, so it can only continue a text")
        try:
            return self.template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except TemplateError as error:
            raise ValueError(f"stillrun: the model's chat template refuses the messages: {error}") from error

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def encode(self, tokenizer: Any, text: str, adds_specials: bool) -> list[int]:
        if len(text) > 8 * self.context and len(text) > self.longest_token * self.context:
            raise ValueError(
                f"stillrun: the prompt has {len(text)} characters, but the context is {self.context} tokens"
            )
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=adds_specials)[0].ids)  # It frees the GIL.


def environment() -> ImmutableSandboxedEnvironment:
    """With what the templates of transformers rely on."""

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    jinja.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja
