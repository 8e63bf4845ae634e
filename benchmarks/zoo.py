"""Library architectures at small but realistic sizes, with random weights. Nothing is downloaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.pretrained import LibraryModel, Workload


def image(side: int) -> tuple[Tensor, ...]:
    return (torch.randn(1, 3, side, side),)


def tokens() -> tuple[Tensor, ...]:
    ids = torch.randint(5, 1000, (1, 64))
    return ids, torch.ones_like(ids)


def from_torchvision(name: str, side: int, **options: Any) -> Workload:
    from torchvision.models import get_model

    return get_model(name, weights=None, **options), image(side)


def convnext() -> Workload:
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    stages = [(48, 96, 2), (96, 192, 2), (192, 384, 4), (384, None, 2)]
    return ConvNeXt([CNBlockConfig(*stage) for stage in stages]), image(128)


def swin() -> Workload:
    from torchvision.models import SwinTransformer

    return SwinTransformer([4, 4], 48, [2, 2, 2], [3, 6, 12], [7, 7]), image(112)


def densenet() -> Workload:
    from torchvision.models import DenseNet

    return DenseNet(24, (4, 6, 8, 4), 48), image(128)


def from_timm(name: str, side: int, **options: Any) -> Workload:
    import timm

    return timm.create_model(name, pretrained=False, **options), image(side)


def from_transformers(name: str, **settings: Any) -> Any:
    import transformers

    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**settings))


def encoder(name: str, /, **settings: Any) -> Workload:
    body = {"hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 1024}
    return from_transformers(name, vocab_size=4000, **body | settings), tokens()


SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
decoder = partial(encoder, intermediate_size=704, num_key_value_heads=2, use_cache=False, **SPECIAL_TOKENS)


def deberta() -> Workload:
    positions = {"position_buckets": 256, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
    return encoder(
        "DebertaV2Model", relative_attention=True, share_att_key=True, norm_rel_ebd="layer_norm", **positions
    )


def t5_encoder() -> Workload:
    sizes = {"vocab_size": 4000, "d_model": 256, "d_ff": 704, "num_layers": 3, "num_heads": 4}
    return from_transformers("T5EncoderModel", feed_forward_proj="gated-gelu", **sizes), tokens()


def mamba() -> Workload:
    model = from_transformers("MambaModel", vocab_size=4000, hidden_size=256, num_hidden_layers=2, use_cache=False)
    return model, (torch.randint(5, 1000, (1, 16)),)


def dinov2() -> Workload:
    sizes = {"hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4, "image_size": 224}
    return from_transformers("Dinov2Model", **sizes), image(140)


def detr() -> Workload:
    from transformers import ResNetConfig

    backbone = ResNetConfig(
        embedding_size=32, hidden_sizes=[64, 128, 256, 512], depths=[1, 1, 2, 1], out_features=["stage4"]
    )
    sizes = {"d_model": 128, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 512, "decoder_ffn_dim": 512}
    return from_transformers("DetrForObjectDetection", backbone_config=backbone, num_queries=50, **sizes), image(192)


def whisper_encoder() -> Workload:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    config = WhisperConfig(
        d_model=256, encoder_layers=2, encoder_attention_heads=4, encoder_ffn_dim=1024, max_source_positions=250
    )
    return WhisperEncoder(config), (torch.randn(1, 80, 500),)


def two_convolutions(fan_in: int, width: int) -> nn.Sequential:
    layers = [(nn.Conv2d(n, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()) for n in (fan_in, width)]
    return nn.Sequential(*layers[0], *layers[1])


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()
        self.downs = nn.ModuleList(map(two_convolutions, (3, *widths), widths))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merges = nn.ModuleList(two_convolutions(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for down in self.downs:
            x = down(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, merge, skip in zip(self.ups, self.merges, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.head(x)


class GruTagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(4000, 128)
        self.gru = nn.GRU(128, 128, 2, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(256, 17)

    def forward(self, ids: Tensor) -> Tensor:
        return self.tags(self.gru(self.words(ids))[0]).log_softmax(-1)


class GraphNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(128, 64), nn.Linear(64, 64), nn.Linear(64, 7)])

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges[0], edges[1]
        degree = x.new_ones(x.size(0)).index_add(0, target, x.new_ones(target.size(0)))
        weight = (degree[source] * degree[target]).rsqrt()[:, None]
        for number, layer in enumerate(self.layers):
            x = layer(x.relu() if number else x)
            x = (x / degree[:, None]).index_add(0, target, x[source] * weight)
        return x.log_softmax(-1)


@torch.no_grad()
def enlivened(make: Callable[[], Workload]) -> Workload:
    """So that every branch counts, weights that start at zero get values, and batch norms get fitted statistics."""
    model, args = make()
    for name, weight in model.named_parameters():
        if weight.abs().max() < 1e-4:
            is_scale = not name.endswith("bias") and (weight.dim() <= 1 or "scale" in name)
            weight.uniform_(0.1, 0.3) if is_scale else weight.normal_(0, 0.02)
    model.eval()
    if norms := [part for part in model.modules() if isinstance(part, nn.BatchNorm2d)]:
        for norm in norms:
            norm.train().momentum = 1.0
        model(*(torch.cat([x, *(torch.randn_like(x) for _ in range(3))]) for x in args))
        for variance in (norm.get_buffer("running_var") for norm in norms):
            variance.add_(0.1 * variance.mean())
    return LibraryModel(model), args


MAKERS: dict[str, Callable[[], Workload]] = {
    "efficientnet_b0": partial(from_torchvision, "efficientnet_b0", 160),
    "convnext": convnext,
    "swin": swin,
    "shufflenet_v2": partial(from_torchvision, "shufflenet_v2_x1_0", 224),
    "densenet": densenet,
    "squeezenet": partial(from_torchvision, "squeezenet1_1", 224),
    "mobilenet_v3_small": partial(from_torchvision, "mobilenet_v3_small", 224),
    "lraspp": partial(from_torchvision, "lraspp_mobilenet_v3_large", 192, weights_backbone=None),
    "deeplabv3": partial(from_torchvision, "deeplabv3_mobilenet_v3_large", 128, weights_backbone=None),
    "mobilevit_xxs": partial(from_timm, "mobilevit_xxs", 192),
    "resnest14d": partial(from_timm, "resnest14d", 96),
    "coat_lite_tiny": partial(from_timm, "coat_lite_tiny", 96, img_size=96),
    "deberta_v2": deberta,
    "modernbert": partial(
        encoder, "ModernBertModel", local_attention=32, cls_token_id=1, sep_token_id=2, **SPECIAL_TOKENS
    ),
    "albert": partial(encoder, "AlbertModel"),
    "t5_encoder": t5_encoder,
    "llama": partial(decoder, "LlamaForCausalLM"),
    "gemma2": partial(decoder, "Gemma2ForCausalLM", head_dim=64, sliding_window=32),
    "mixtral": partial(decoder, "MixtralForCausalLM", num_local_experts=4),
    "mamba": mamba,
    "dinov2": dinov2,
    "detr": detr,
    "whisper_encoder": whisper_encoder,
    "unet": lambda: (UNet(), image(96)),
    "gru_tagger": lambda: (GruTagger(), (torch.randint(4000, (4, 40)),)),
    "gcn": lambda: (GraphNetwork(), (torch.randn(2700, 128), torch.randint(2700, (2, 10_000)))),
}
ZOO: dict[str, Callable[[], Workload]] = {name: partial(enlivened, make) for name, make in MAKERS.items()}
