"""Pretrained models, with real inputs to calibrate on and others to measure the error on."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.pretrained import LibraryModel

Inputs = tuple[Tensor, ...]

CALIBRATION_SIZE = 24
BATCH, TOKENS, PIXELS = 4, 64, 224

# Of scikit-image's samples, whose documentation credits each. No photograph is in both lists.
CALIBRATION_PHOTOS = ("astronaut", "rocket", "camera", "immunohistochemistry", "grass", "coins")
UNSEEN_PHOTOS = ("chelsea", "coffee", "hubble_deep_field", "retina", "brick", "clock")


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    calibration: list[Inputs]
    unseen: list[Inputs]
    is_transformer: bool = True


def passages(half: int) -> list[str]:
    """Of Python's reference manual. The two halves share no topic."""
    texts = [" ".join(topics[name].split()) for name in sorted(topics)[half::2]]
    found = [text[start : start + 500] for text in texts for start in range(0, len(text) - 500, 500)]
    return random.Random(0).sample(found, len(found))


def text_subject(name: str, head: str) -> Subject:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batches(texts: Sequence[str], count: int) -> list[Inputs]:
        shape: dict[str, Any] = {"padding": "max_length", "truncation": True, "max_length": TOKENS}
        encoded = tokenizer(texts[: count * BATCH], **shape, return_tensors="pt")
        return list(zip(encoded.input_ids.split(BATCH), encoded.attention_mask.split(BATCH), strict=True))

    model = LibraryModel(getattr(transformers, head).from_pretrained(name), "input_ids", "attention_mask")
    return Subject(model.eval(), batches(passages(0), CALIBRATION_SIZE), batches(passages(1), 8))


def image_subject(name: str, is_transformer: bool) -> Subject:
    import skimage.data
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(name)
    mean, deviation = (torch.tensor(x).view(3, 1, 1) for x in (processor.image_mean, processor.image_std))
    places = random.Random(0)

    def crop(photo_name: str) -> Inputs:
        photo = torch.tensor(getattr(skimage.data, photo_name)())
        photo = photo.permute(2, 0, 1) if photo.dim() == 3 else photo.expand(3, -1, -1)
        side = int(min(photo.shape[1:]) * places.uniform(0.6, 1))
        y, x = (places.randint(0, size - side) for size in photo.shape[1:])
        pixels = F.interpolate(
            photo[None, :, y : y + side, x : x + side] / 255, PIXELS, mode="bilinear", antialias=True
        )
        return (((pixels - mean) / deviation).contiguous(),)

    model = LibraryModel(transformers.AutoModelForImageClassification.from_pretrained(name))
    calibration = [crop(photo) for photo in CALIBRATION_PHOTOS * (CALIBRATION_SIZE // len(CALIBRATION_PHOTOS))]
    return Subject(model.eval(), calibration, [crop(photo) for photo in UNSEEN_PHOTOS * 2], is_transformer)


MINILM = "sentence-transformers/all-MiniLM-L6-v2"

SUBJECTS: dict[str, Callable[[], Subject]] = {
    "all_minilm_l6": lambda: text_subject(MINILM, "AutoModel"),
    "distilbert_sst2": lambda: text_subject(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification"
    ),
    "resnet50": lambda: image_subject("microsoft/resnet-50", is_transformer=False),
    "vit_base": lambda: image_subject("google/vit-base-patch16-224", is_transformer=True),
}
