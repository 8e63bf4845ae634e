"""Models from Hugging Face, with their real weights and real inputs. Each downloads when it is first built."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillrun._trees import leaves

Workload = tuple[nn.Module, tuple[Tensor, ...]]

TEXTS = [
    "The plot takes a while to find its feet, but the last hour is as gripping as anything that I have seen this "
    "year, and the two leads make even the quietest scenes worth watching twice.",
    "A slow, muddled film that wastes a fine cast.",
]


class LibraryModel(nn.Module):
    """Takes tensors by position and returns a tuple of them, as every peer can handle. The last are `keywords`."""

    def __init__(self, model: nn.Module, *keywords: str, **settings: Any) -> None:
        super().__init__()
        self.model, self.keywords, self.settings = model, keywords, settings

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        count = len(tensors) - len(self.keywords)
        keywords = dict(zip(self.keywords, tensors[count:], strict=True))
        return tuple(x for x in leaves(self.model(*tensors[:count], **keywords, **self.settings)) if x is not None)


def text_model(name: str, head: str, **settings: Any) -> Workload:
    """On a padded batch of two reviews."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    names = ("input_ids", "attention_mask")
    model = getattr(transformers, head).from_pretrained(name)
    return LibraryModel(model, *names, **settings), tuple(batch[key] for key in names)


def image_model(name: str, head: str = "AutoModelForImageClassification") -> Workload:
    """On the photograph of a flower that scikit-learn ships (by danielbuechele, CC BY 2.0), scaled to [-1, 1]."""
    import transformers
    from sklearn.datasets import load_sample_image

    photo = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[None] / 127.5 - 1
    pixels = F.interpolate(photo, (224, 224), mode="bilinear", antialias=True).contiguous()
    return LibraryModel(getattr(transformers, head).from_pretrained(name)), (pixels,)


def vowel() -> Tensor:
    """Two seconds of a synthetic one whose pitch rises, with a mean of 0 and a variance of 1."""
    seconds = torch.arange(32_000) / 16_000
    phase = 2 * torch.pi * (110 * seconds + 20 * seconds**2)
    sound = torch.stack([torch.sin(harmonic * phase) / harmonic for harmonic in range(1, 25)]).sum(0)
    return F.layer_norm(sound, sound.shape)[None]


def speech_model(name: str) -> Workload:
    import transformers

    return LibraryModel(transformers.AutoModelForCTC.from_pretrained(name)), (vowel(),)


PRETRAINED: dict[str, Callable[[], Workload]] = {
    "all_minilm_l6": lambda: text_model("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "distilbert_sst2": lambda: text_model(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification"
    ),
    "distilgpt2": lambda: text_model("distilbert/distilgpt2", "AutoModelForCausalLM", use_cache=False),
    "resnet50": lambda: image_model("microsoft/resnet-50"),
    "vit_base": lambda: image_model("google/vit-base-patch16-224"),
    "detr_resnet50": lambda: image_model("facebook/detr-resnet-50", "AutoModelForObjectDetection"),
    "wav2vec2_base": lambda: speech_model("facebook/wav2vec2-base-960h"),
}


# The shape of Llama-3.2-1B, for a model with random weights.
LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
