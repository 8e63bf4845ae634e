"""Turns a conversation or a text into the tokens of a prompt."""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from stillrun._serve.bundle import Manifest

EXCHANGE = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]


class Prompts:
    def __init__(self, manifest: Manifest, tokenizer: str, context: int) -> None:
        self.text, self.context = tokenizer, context
        self.tokenizer = plain_tokenizer(tokenizer)
        self.template = manifest.template and environment().from_string(manifest.template, manifest.special_tokens)
        self.mark = secrets.token_hex(12)

    @cached_property
    def specials(self) -> list[str]:
        """The longest first. Some models do not flag as special the tokens with which their template marks a turn."""
        frame = ""
        with suppress(ValueError):
            frame = self.render(EXCHANGE)
        added = self.tokenizer.get_added_tokens_decoder().values()
        found = (x.content for x in added if x.special or (x.content in frame and not x.content.isspace()))
        return sorted(found, key=len, reverse=True)

    def of_text(self, text: str) -> list[int]:
        """Whoever writes a whole prompt means the special tokens that it spells."""
        self.check_length(text)
        return encode(self.tokenizer, text, adds_specials=True)

    def of_messages(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Only the template's special tokens count. One that a message spells stays text."""
        self.check_length(said := "".join(value for message in messages for value in message.values()))
        spelled = [special for special in self.specials if special in said]
        if not spelled:
            return encode(self.tokenizer, self.render(messages))
        hidden = {special: f"{self.mark}.{index};" for index, special in enumerate(spelled)}
        text = self.render([{key: replaced(value, hidden) for key, value in one.items()} for one in messages])
        text = replaced(replaced(text, self.aliases), {escape: special for special, escape in hidden.items()})
        return encode(self.literal_tokenizer, text)

    @cached_property
    def aliases(self) -> dict[str, str]:
        return {special: f"{self.mark}-{index};" for index, special in enumerate(self.specials)}

    @cached_property
    def literal_tokenizer(self) -> Any:
        """It knows each special token by its alias alone."""
        whole, aliases = json.loads(self.text), self.aliases
        for token in whole["added_tokens"]:
            token["content"] = aliases.get(token["content"], token["content"])
        model = whole["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {aliases.get(piece, piece): token for piece, token in model["vocab"].items()}
        else:
            model["vocab"] = [(aliases.get(piece, piece), score) for piece, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if aliases.keys().isdisjoint([*pair, "".join(pair)])]
        if model.get("unk_token") in aliases:
            model["unk_token"] = aliases[model["unk_token"]]
        return plain_tokenizer(json.dumps(whole))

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

    def check_length(self, text: str) -> None:
        """Before any slow work."""
        if len(text) > 8 * self.context and len(text) > self.longest_token * self.context:
            raise ValueError(
                f"stillrun: the prompt has {len(text)} characters, but the context is {self.context} tokens"
            )


def plain_tokenizer(text: str) -> Any:
    tokenizer = Tokenizer.from_str(text)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def encode(tokenizer: Any, text: str, adds_specials: bool = False) -> list[int]:
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=adds_specials)[0].ids)  # It frees the GIL.


def replaced(text: str, replacements: Mapping[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def environment() -> ImmutableSandboxedEnvironment:
    """With what the templates of transformers rely on."""

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    jinja.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja
