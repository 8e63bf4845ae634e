"""Small random models of transformers that generate."""

import torch
import transformers

TOKENS = {"vocab_size": 99, "pad_token_id": 0, "eos_token_id": None, "bos_token_id": None}
DECODER = TOKENS | {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "tie_word_embeddings": True,
}
CONFIGS = {
    "llama": DECODER,
    "qwen3": DECODER | {"head_dim": 16, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "mistral": DECODER | {"sliding_window": 6},
    "gpt2": TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2},
    "t5": TOKENS
    | {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 64,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
        "initializer_factor": 2.0,
    },
}


def make(name, **changes):
    config = transformers.AutoConfig.for_model(name, **CONFIGS.get(name, DECODER) | changes)
    head = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return head.from_config(config).eval()


def prompt(batch, length, tokens=99):
    return torch.randint(1, tokens, (batch, length))
