"""llama.cpp on the same weights, through the bindings that pip compiles for this CPU."""

import ctypes
import json
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from benchmarks import artifacts


def add_tokenizer(writer: Any, tokenizer: Any) -> None:
    """One of byte pairs. It is given token ids, so how it would split a text does not matter."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in tokenizer.added_tokens_encoder else 1 for token in tokens])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)


def write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    """Of a model of the Llama family, in float32."""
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
    add_tokenizer(writer, tokenizer) if tokenizer else writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # It rotates neighbours, and not the halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(model: Any, form: str, tokenizer: Any = None) -> Path:
    library = import_module("llama_cpp")
    name = artifacts.fingerprint(model, (), version("llama-cpp-python"), *["with a tokenizer"] * bool(tokenizer))
    whole = artifacts.cached(f"{name}.F32.gguf", lambda path: write_gguf(model, tokenizer, path))

    def quantize(path: Path) -> None:
        options = library.llama_model_quantize_default_params()
        options.ftype = getattr(library, f"LLAMA_FTYPE_MOSTLY_{form}")
        if library.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp cannot quantise to {form}")

    return artifacts.cached(f"{name}.{form}.gguf", quantize)


# llama.cpp configures AMX once for each thread, and would crash after another library had released the tiles there.
own_thread = ThreadPoolExecutor(1)


class Llama:
    """`form` is "F32", "Q8_0" or "Q4_0"."""

    def __init__(self, model: Any, form: str, flash_attention: bool, rows: int, positions: int) -> None:
        self.library = library = import_module("llama_cpp")
        self.silence = library.llama_log_callback(lambda *_: None)
        library.llama_log_set(self.silence, None)
        library.llama_backend_init()
        self.path = gguf_file(model, form)
        options = library.llama_context_default_params()
        options.n_ctx = options.n_batch = rows * (positions + -positions % 256)
        options.n_seq_max = rows
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = int(flash_attention)
        self.model = library.llama_model_load_from_file(bytes(self.path), library.llama_model_default_params())
        self.context, self.vocabulary = library.llama_init_from_model(self.model, options), model.config.vocab_size
        self.batch = library.llama_batch_init(options.n_batch, 0, 1)

    def crop(self, length: int) -> None:
        self.library.llama_memory_seq_rm(self.library.llama_get_memory(self.context), -1, length, -1)

    def decode(self, rows: list[list[int]], start: int) -> float:
        """Gives the seconds that it took, for tokens from position `start` on."""
        batch, count = self.batch, len(rows[0])
        batch.n_tokens = len(rows) * count
        for i in range(batch.n_tokens):
            row, place = divmod(i, count)
            batch.token[i], batch.pos[i], batch.logits[i] = rows[row][place], start + place, place == count - 1
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, row

        def timed() -> float:
            begin = perf_counter()
            if self.library.llama_decode(self.context, batch):
                raise RuntimeError("llama_decode failed")
            return perf_counter() - begin

        return own_thread.submit(timed).result()

    def logits(self) -> Tensor:
        """After the last row."""
        return torch.tensor(self.library.llama_get_logits_ith(self.context, -1)[: self.vocabulary])

    def close(self) -> None:
        self.library.llama_batch_free(self.batch)
        self.library.llama_free(self.context)
        self.library.llama_model_free(self.model)
