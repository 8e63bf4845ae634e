"""Further small models, bound by per-op overhead: other structures, and sizes that fit no vector width.

They show whether what was tuned on the main workloads holds for models in general.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def batch_norm(width: int) -> nn.BatchNorm1d:
    """With the statistics of a trained layer: fresh ones make it the identity, and would hide a wrong fold."""
    norm = nn.BatchNorm1d(width)
    statistics = {"running_mean": 0.1 * torch.randn(width), "running_var": torch.rand(width) + 0.5}
    affine = {"weight": torch.rand(width) + 0.5, "bias": 0.1 * torch.randn(width)}
    norm.load_state_dict(norm.state_dict() | statistics | affine)
    return norm


def keyword_spotter() -> nn.Sequential:
    """Dense and depthwise-separable 1-D convolutions over 13 cepstral coefficients."""
    return nn.Sequential(
        nn.Conv1d(13, 22, 5, padding=2, bias=False), batch_norm(22), nn.ReLU(), nn.MaxPool1d(2),
        nn.Conv1d(22, 22, 7, padding=3, groups=22, bias=False), batch_norm(22), nn.ReLU(),
        nn.Conv1d(22, 35, 1, bias=False), batch_norm(35), nn.ReLU(),
        nn.Conv1d(35, 35, 3, stride=2, padding=1, groups=35), nn.Hardswish(),
        nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(35, 11), nn.LogSoftmax(1),
    )  # fmt: skip


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain


class DecoderBlock(nn.Module):
    """A pre-norm block with its masked attention, RMSNorm and SwiGLU all spelled out."""

    def __init__(self, width: int = 42, heads: int = 3, hidden: int = 100) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = RmsNorm(width), RmsNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, hidden_from: Tensor) -> Tensor:
        batch, length, width = x.shape
        q, k, v = self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        mixed = scores.masked_fill(hidden_from, float("-inf")).softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        normed = self.norm2(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class GruLoop(nn.Module):
    """A gated recurrent cell in a loop over `unbind`, which collects every state in a list."""

    def __init__(self, features: int = 19, width: int = 37) -> None:
        super().__init__()
        self.initial = nn.Parameter(torch.randn(1, width))
        self.from_input, self.from_state = nn.Linear(features, 3 * width), nn.Linear(width, 3 * width)
        self.head = nn.Linear(width, 5)

    def forward(self, xs: Tensor) -> Tensor:
        h = self.initial.expand(xs.size(0), -1)
        states = []
        for x in xs.unbind(1):
            reset_x, keep_x, new_x = self.from_input(x).chunk(3, 1)
            reset_h, keep_h, new_h = self.from_state(h).chunk(3, 1)
            keep = torch.sigmoid(keep_x + keep_h)
            h = keep * h + (1 - keep) * torch.tanh(new_x + torch.sigmoid(reset_x + reset_h) * new_h)
            states.append(h)
        return self.head(torch.stack(states, 1))


class Tagger(nn.Module):
    """A bidirectional `nn.LSTM` that labels each token."""

    def __init__(self, dim: int = 25, width: int = 29, tags: int = 9) -> None:
        super().__init__()
        self.words = nn.Embedding(500, dim)
        self.lstm = nn.LSTM(dim, width, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, tags)

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.lstm(self.words(tokens))
        return self.head(states).log_softmax(-1)


class CrossRanker(nn.Module):
    """Embeddings and dense features through a cross network, beside a deep tower."""

    def __init__(self, fields: int = 5, dim: int = 7, dense: int = 11) -> None:
        super().__init__()
        width = fields * dim + dense
        self.tables = nn.ModuleList(nn.Embedding(300, dim) for _ in range(fields))
        self.crosses = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.deep = nn.Sequential(nn.Linear(width, 50), nn.LeakyReLU(0.1), nn.Linear(50, 27), nn.LeakyReLU(0.1))
        self.head = nn.Linear(width + 27, 1)

    def forward(self, ids: Tensor, dense: Tensor) -> Tensor:
        features = [torch.log1p(dense.abs())]
        for i, table in enumerate(self.tables):
            features.append(table(ids[:, i]))
        base = torch.cat(features, 1)
        crossed = base
        for cross in self.crosses:
            crossed = base * cross(crossed) + crossed
        return self.head(torch.cat([crossed, self.deep(base)], 1)).squeeze(1).sigmoid()


class GatedResidual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner, self.gated, self.norm = nn.Linear(width, width), nn.Linear(width, 2 * width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + F.glu(self.gated(F.elu(self.inner(x)))))


class GatedTabular(nn.Module):
    """A classifier of table rows: a soft choice of columns, then gated residual blocks."""

    def __init__(self, columns: int = 23, width: int = 45, classes: int = 7) -> None:
        super().__init__()
        self.standardize, self.choose = batch_norm(columns), nn.Linear(columns, columns)
        self.body = nn.Sequential(
            nn.Linear(columns, width), GatedResidual(width), GatedResidual(width), nn.Linear(width, classes)
        )

    def forward(self, rows: Tensor) -> Tensor:
        rows = self.standardize(rows)
        return self.body(rows * self.choose(rows).softmax(1)).softmax(1)


FURTHER: dict[str, Callable[[], tuple[nn.Module, tuple[Tensor, ...]]]] = {
    "keyword_spotter_t49": lambda: (keyword_spotter(), (torch.randn(1, 13, 49),)),
    "decoder_block_s11": lambda: (DecoderBlock(), (torch.randn(1, 11, 42), torch.ones(11, 11).triu(1).bool())),
    "gru_loop_t21": lambda: (GruLoop(), (torch.randn(2, 21, 19),)),
    "tagger_s17": lambda: (Tagger(), (torch.randint(500, (1, 17)),)),
    "cross_ranker_b6": lambda: (CrossRanker(), (torch.randint(300, (6, 5)), torch.randn(6, 11))),
    "gated_tabular_b3": lambda: (GatedTabular(), (torch.randn(3, 23),)),
}
