"""llama.cpp on the same weights, through the bindings that pip compiles for this CPU."""

import ctypes
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import artifacts


def write_gguf(model: Any, path: Path) -> None:
    """Of a model of the Llama family, in float32 and with no tokenizer."""
    gguf, config = import_module("gguf"), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # It rotates neighbours, and not the halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Llama:
    """`form` is "F32", "Q8_0" or "Q4_0"."""

    def __init__(self, model: Any, form: str, flash_attention: bool) -> None:
        self.library = library = import_module("llama_cpp")
        self.silence = library.llama_log_callback(lambda *_: None)
        library.llama_log_set(self.silence, None)
        library.llama_backend_init()
        self.path = self.file(model, form)
        options = library.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = 256
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = int(flash_attention)
        loaded = library.llama_model_load_from_file(bytes(self.path), library.llama_model_default_params())
        self.context, self.vocabulary = library.llama_init_from_model(loaded, options), model.config.vocab_size

    def file(self, model: Any, form: str) -> Path:
        name = artifacts.fingerprint(model, (), version("llama-cpp-python"))
        whole = artifacts.cached(f"{name}.F32.gguf", lambda path: write_gguf(model, path))

        def quantize(path: Path) -> None:
            options = self.library.llama_model_quantize_default_params()
            options.ftype = getattr(self.library, f"LLAMA_FTYPE_MOSTLY_{form}")
            if self.library.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(options)):
                raise RuntimeError(f"llama.cpp cannot quantise to {form}")

        return artifacts.cached(f"{name}.{form}.gguf", quantize)

    def forget(self) -> None:
        self.library.llama_memory_clear(self.library.llama_get_memory(self.context), False)

    def decode(self, tokens: list[int]) -> None:
        array = (self.library.llama_token * len(tokens))(*tokens)
        if self.library.llama_decode(self.context, self.library.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama_decode failed")

    def logits(self) -> Tensor:
        return torch.tensor(self.library.llama_get_logits_ith(self.context, -1)[: self.vocabulary])
