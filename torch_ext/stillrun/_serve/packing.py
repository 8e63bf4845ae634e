"""Makes a bundle of a model of Hugging Face, and holds it against the library that the model came from."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import cached_file

from stillrun._compat.pooling import pool_without_branches
from stillrun._compile import compile
from stillrun._generate import Generator
from stillrun._model.options import Precision
from stillrun._serve.bundle import Bundle, Kind, Manifest
from stillrun._serve.prompts import Prompts
from stillrun._serve.texts import Texts, TokenFields

SAMPLES = ["One.", "  A second text,\nwhich is LONGER than the first. ", "Und ein dritter: \N{SLIGHTLY SMILING FACE}"]

ARGUMENTS = ("input_ids", "attention_mask", "token_type_ids")

# These mark a part of a template for training, and render as nothing.
GENERATION_TAGS = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")


def bundle_of(source: str, precision: Precision, max_batch: int, cache_bytes: int) -> Bundle:
    """`source` is a folder, or a name on the hub. No code of the model's own is run."""
    transformers.logging.set_verbosity_error()
    kind, name = kind_of(source), Path(source).resolve().name if Path(source).is_dir() else source
    if kind != "chat":
        return encoder_bundle(source, kind, name, precision)
    # Rounding needs no more of a weight than the checkpoint has, and that may be half the memory.
    dtype = torch.float32 if precision == "float32" else "auto"
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, trust_remote_code=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    template = tokenizer.get_chat_template() if tokenizer.chat_template else None
    manifest = Manifest(
        kind,
        name,
        precision,
        template=template
        and GENERATION_TAGS.sub(lambda tag: tag[1] + (" endif " if tag[2] else " if 1 ") + tag[3], template),
        special_tokens={key: value for key, value in tokenizer.special_tokens_map.items() if isinstance(value, str)},
    )
    text, messages = text_of(tokenizer), [{"role": "user", "content": SAMPLES[1]}]
    prompts = Prompts(manifest, text, 1 << 20)
    check_tokens(prompts.of_text(SAMPLES[1]), tokenizer(SAMPLES[1])["input_ids"])
    if template:
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        check_tokens(prompts.of_messages(messages), expected)
    return Bundle(manifest, text, Generator(model, precision=precision, max_batch=max_batch, cache_bytes=cache_bytes))


def kind_of(source: str) -> Kind:
    def settings(name: str) -> Any:
        path = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
        return json.loads(Path(path).read_bytes()) if path else {}

    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    architecture = next(iter(config.architectures or []), "")
    stated = settings("config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    if stated == "CrossEncoder" or architecture.endswith("ForSequenceClassification"):
        return "reranker"
    if stated == "SentenceTransformer" and settings("modules.json"):
        return "embedder"
    if stated == "SentenceTransformer" and not config.is_encoder_decoder:
        generates = issubclass(getattr(transformers, architecture, object), transformers.GenerationMixin)
        return "chat" if generates else "embedder"
    raise ValueError(f"stillrun: '{source}' is a {architecture or stated}, and no chat model, embedder or reranker")


def text_of(tokenizer: Any) -> str:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"stillrun: the model's {type(tokenizer).__name__} is not built on the library tokenizers")
    return str(tokenizer.backend_tokenizer.to_str())


def check_tokens(ours: object, theirs: object) -> None:
    if ours != theirs:
        raise ValueError("stillrun: the model prepares its texts in a way that a packed file cannot hold")


class Encoding(nn.Module):
    """A model of sentence-transformers, from its tokens to its embeddings or its scores."""

    def __init__(self, model: nn.Module, kind: Kind, constants: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.kind, self.constants = model, kind, constants
        self.eval()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Any:
        given = zip(ARGUMENTS, (input_ids, attention_mask, token_type_ids), strict=True)
        results = self.model(self.constants | {name: tensor for name, tensor in given if tensor is not None})
        if self.kind == "reranker":
            return results["scores"].reshape(-1)
        return results["sentence_embedding"][:, : self.model.truncate_dim]


def encoder_bundle(source: str, kind: Kind, name: str, precision: Precision) -> Bundle:
    import sentence_transformers  # here, since it takes seconds

    opener: Any = (
        sentence_transformers.CrossEncoder if kind == "reranker" else sentence_transformers.SentenceTransformer
    )
    model = opener(source, device="cpu", trust_remote_code=False, model_kwargs={"dtype": torch.float32})
    if kind == "reranker" and model.num_labels != 1:
        raise ValueError(f"stillrun: '{source}' is a classifier with {model.num_labels} labels. A reranker has one")
    tokenizer, prompt = model.tokenizer, model.prompts.get(model.default_prompt_name) or ""
    query = SAMPLES[0] if kind == "reranker" else None

    def features_of(texts: list[str]) -> dict[str, Any]:
        return dict(model.preprocess([(query, text) for text in texts] if query else texts, prompt=prompt or None))

    features = features_of(SAMPLES)
    tensors = {name: features.pop(name) for name in ARGUMENTS if name in features}
    fills = dict(zip(ARGUMENTS, (tokenizer.pad_token_id, 0, tokenizer.pad_token_type_id), strict=True))
    manifest = Manifest(
        kind,
        name,
        precision,
        padding={name: fills[name] for name in tensors},
        pads_left=tokenizer.padding_side == "left",
        max_length=model.max_seq_length,
        truncates_left=tokenizer.truncation_side == "left",
        prompt=prompt,
    )
    samples = [*SAMPLES, "Too long. " * min(manifest.max_length, 1 << 15)]
    texts, expected = Texts(manifest, text := text_of(tokenizer)), features_of(samples)
    rows: list[TokenFields] = texts.encode(samples, query)
    check_tokens([x.tolist() for x in texts.padded(rows, unit=1)], [expected[name].tolist() for name in tensors])
    check_tokens([name for name, value in features.items() if isinstance(value, Tensor)], [])
    pool_without_branches(model)
    return Bundle(
        manifest, text, compile(Encoding(model, kind, features), tuple(tensors.values()), precision=precision)
    )
