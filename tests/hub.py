"""The pretrained models that tests download."""

import huggingface_hub
import pytest

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def available(name):
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except huggingface_hub.errors.LocalEntryNotFoundError as error:  # A wrong name is another error.
        pytest.skip(f"Hugging Face is out of reach: {error}")
    return name
