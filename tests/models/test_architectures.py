"""Well-known architectures at small sizes with random weights, captured at one shape and called at four."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch
import transformers as hf
from torch import Tensor, nn

import stillrun
from eager import Args, assert_agree, check
from stillrun._compat import torchscript as jit

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::FutureWarning", "ignore:(?s).*(deprecated|prototype stage)"
)

VOCABULARY = 50
BATCHES_AND_LENGTHS = [(2, 7), (3, 12), (1, 5), (4, 9)]
SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}


class Architecture(NamedTuple):
    model: nn.Module
    inputs: Callable[[int, int], Args]


class Tensors(nn.Module):
    """Calls a model in such a way that only tensors go in and out."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *args: Any) -> Any:
        return self.call(self.model, *args)


def padded_text(batch, length):
    mask = torch.arange(length) < torch.randint(2, length, (batch, 1))
    return torch.randint(VOCABULARY, (batch, length)), mask.long()


def text(model):
    return Architecture(Tensors(model, lambda m, ids, mask: m(input_ids=ids, attention_mask=mask)[0]), padded_text)


def signal(model, shape):
    return Architecture(Tensors(model, lambda m, x: m(x)[0]), lambda *sizes: (torch.randn(shape(*sizes)),))


def bert():
    return text(hf.BertModel(hf.BertConfig(vocab_size=VOCABULARY, **SIZES)))


def bert_with_spelled_out_attention():
    return text(hf.BertModel(hf.BertConfig(vocab_size=VOCABULARY, attn_implementation="eager", **SIZES)))


def distilbert():
    return text(
        hf.DistilBertModel(hf.DistilBertConfig(vocab_size=VOCABULARY, dim=24, n_layers=2, n_heads=4, hidden_dim=40))
    )


def gpt2():
    config = hf.GPT2Config(vocab_size=VOCABULARY, n_embd=24, n_layer=2, n_head=4, use_cache=False)
    return text(hf.GPT2LMHeadModel(config))


def llama_step():
    def step(model, ids, mask, keys, values):
        cache = hf.DynamicCache()
        for layer in range(2):
            cache.update(keys[layer], values[layer], layer)
        logits = model(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def inputs(batch, past):
        _, mask = padded_text(batch, past + 1)
        return torch.randint(VOCABULARY, (batch, 1)), mask.flip(1), *torch.randn(2, 2, batch, 2, past, 6)

    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=2, **SIZES))
    return Architecture(Tensors(model, step), inputs)


def t5_encoder():
    return text(
        hf.T5EncoderModel(hf.T5Config(vocab_size=VOCABULARY, d_model=24, d_kv=6, d_ff=40, num_layers=2, num_heads=4))
    )


def whisper_encoder():
    config = hf.WhisperConfig(
        num_mel_bins=10,
        d_model=24,
        encoder_layers=2,
        encoder_attention_heads=4,
        encoder_ffn_dim=40,
        max_source_positions=15,
    )
    return signal(hf.models.whisper.modeling_whisper.WhisperEncoder(config), lambda batch, _: (batch, 10, 30))


def vit():
    return signal(hf.ViTModel(hf.ViTConfig(image_size=16, patch_size=4, **SIZES)), lambda batch, _: (batch, 3, 16, 16))


def images(batch, side):
    return batch, 3, 4 * side, 5 * side


def resnet():
    return signal(hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])), images)


def mobilenet_v2():
    model = hf.MobileNetV2Model(hf.MobileNetV2Config(depth_multiplier=0.25, tf_padding=False))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            # The default initialisation fades the signal to nothing.
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return signal(model, images)


def wav2vec2():
    config = hf.Wav2Vec2Config(
        conv_dim=(8, 8), conv_stride=(5, 2), conv_kernel=(10, 3), num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2, **SIZES,
    )  # fmt: skip
    return signal(hf.Wav2Vec2Model(config), lambda batch, length: (batch, 20 * length))


def sequences(batch, length):
    return (torch.randn(batch, length, 12),)


class Recurrent(nn.Module):
    """A scripted nn.LSTM or nn.GRU has overloads in place of a `forward`, so it needs a parent."""

    def __init__(self, layers: nn.RNNBase) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: Tensor):
        return self.layers(x)


def lstm():
    return Architecture(Recurrent(nn.LSTM(12, 10, num_layers=2, bidirectional=True, batch_first=True)), sequences)


def gru():
    return Architecture(Recurrent(nn.GRU(12, 10, num_layers=2)), sequences)


def transformer_encoder():
    return Architecture(nn.TransformerEncoder(nn.TransformerEncoderLayer(12, 2, 20, batch_first=True), 2), sequences)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleDict({name: nn.EmbeddingBag(VOCABULARY, 6) for name in ("clicked", "bought")})
        self.head = nn.Sequential(nn.Linear(17, 9), nn.ReLU(), nn.Linear(9, 1))

    def forward(self, sparse: dict[str, Tensor], dense: list[Tensor]):
        pooled = [bag(sparse[name]) for name, bag in self.bags.items()]
        return self.head(torch.cat(pooled + dense, 1)).sigmoid()


def recommender():
    def inputs(batch, length):
        sparse = {name: torch.randint(VOCABULARY, (batch, length)) for name in ("clicked", "bought")}
        return sparse, [torch.randn(batch, 2), torch.randn(batch, 3)]

    return Architecture(Recommender(), inputs)


def quantised_mlp():
    model = nn.Sequential(nn.Linear(12, 20), nn.ReLU(), nn.Linear(20, 3))
    return Architecture(torch.ao.quantization.quantize_dynamic(model, {nn.Linear}), sequences)


SCRIPTABLE = [lstm, gru, transformer_encoder, recommender]
TEXT = [bert, bert_with_spelled_out_attention, distilbert, gpt2, llama_step, t5_encoder]
SIGNALS = [whisper_encoder, vit, resnet, mobilenet_v2, wav2vec2]


@pytest.mark.parametrize("build", [*TEXT, *SIGNALS, *SCRIPTABLE, quantised_mlp])
def test_traced_architecture_matches_eager(build):
    model, inputs = build()
    calls = [inputs(*sizes) for sizes in BATCHES_AND_LENGTHS]
    with torch.no_grad():
        traced = jit.trace(model.eval(), calls[0], check_trace=False)
    assert_agree(stillrun.compile(traced, debug=True), model, [*calls, calls[0]])


@pytest.mark.parametrize("build", [*TEXT, *SIGNALS, *SCRIPTABLE])
def test_exported_architecture_matches_eager(build):
    model, inputs = build()
    calls = [inputs(*sizes) for sizes in BATCHES_AND_LENGTHS]
    assert_agree(stillrun.compile(model.eval(), calls[0], debug=True), model, [*calls, calls[0]])


@pytest.mark.parametrize("build", SCRIPTABLE)
def test_scripted_architecture_matches_eager(build):
    model, inputs = build()
    check(model, [inputs(*sizes) for sizes in BATCHES_AND_LENGTHS], debug=True)


def test_scripted_transformer_encoder_skips_padding_with_nested_tensors():
    model, inputs = transformer_encoder()
    check(model, [(*inputs(*sizes), None, padded_text(*sizes)[1] == 0) for sizes in BATCHES_AND_LENGTHS])
