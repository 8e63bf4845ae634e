"""Models from Hugging Face, with their real weights and real inputs. Each downloads when it is first built."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Workload = tuple[nn.Module, tuple[Tensor, ...]]

TEXTS = [
    "The plot takes a while to find its feet, but the last hour is as gripping as anything that I have seen this "
    "year, and the two leads make even the quietest scenes worth watching twice.",
    "A slow, muddled film that wastes a fine cast.",
]


class FirstOutput(nn.Module):
    """A model that takes tensors by position and returns one, as tracing needs."""

    def __init__(self, model: nn.Module, names: tuple[str, ...], **settings: Any) -> None:
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *tensors: Tensor) -> Any:
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.settings)[0]


def text_model(name: str, head: str, **settings: Any) -> Workload:
    """On a padded batch of two reviews."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    names = ("input_ids", "attention_mask")
    model = getattr(transformers, head).from_pretrained(name)
    return FirstOutput(model, names, **settings), tuple(batch[key] for key in names)


def image_model(name: str) -> Workload:
    """On the photograph of a flower that scikit-learn ships (by danielbuechele, CC BY 2.0), scaled to [-1, 1]."""
    import transformers
    from sklearn.datasets import load_sample_image

    photo = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[None] / 127.5 - 1
    pixels = F.interpolate(photo, (224, 224), mode="bilinear", antialias=True).contiguous()
    return FirstOutput(transformers.AutoModelForImageClassification.from_pretrained(name), ("pixel_values",)), (pixels,)


PRETRAINED: dict[str, Callable[[], Workload]] = {
    "all_minilm_l6": lambda: text_model("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "distilbert_sst2": lambda: text_model(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification"
    ),
    "distilgpt2": lambda: text_model("distilbert/distilgpt2", "AutoModelForCausalLM", use_cache=False),
    "resnet50": lambda: image_model("microsoft/resnet-50"),
    "vit_base": lambda: image_model("google/vit-base-patch16-224"),
}
