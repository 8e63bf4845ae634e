"""Models and measures for the tests of precision."""

from pathlib import Path

import torch
from torch import nn

from stillrun._trees import leaves

LIMITS = {"bfloat16": 0.006, "int8": 0.05, "int4": 0.15}  # For the error of the models below.

# Each file there is a `Residual(8)` with calibration, or in that dtype. Its answers are those of float32.
STORED = Path(__file__).parent / "precision" / "stored"
STORED_LIMITS = {"bfloat16": 0.006, "float16": 0.001, "int8": 0.03, "int4": 0.1}


def error(got, expected):
    got, expected = (torch.cat([x.flatten().double() for x in leaves(y) if x is not None]) for y in (got, expected))
    return float((got - expected).norm() / expected.norm())


def weighted(report):
    """The kernel and the precision of each step that reads a weight in panels."""
    kernels = ("gemm", "convolution", "winograd", "gather")
    return [(step.kernel, step.precision) for step in report.steps if any(name in step.kernel for name in kernels)]


def precisions(report):
    return [precision for _, precision in weighted(report)]


def mlp():
    return nn.Sequential(
        nn.Linear(300, 132), nn.GELU(), nn.Linear(132, 200), nn.LayerNorm(200), nn.Linear(200, 67)
    ).eval()


class Residual(nn.Module):
    def __init__(self, channels=28):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, channels, 5, 2, 2), nn.BatchNorm2d(channels), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(channels, 22, 3, padding=1), nn.SiLU(), nn.Conv2d(22, channels, 1))
        self.head = nn.Conv2d(channels, 70, 1, 2)
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        y = self.block(x)
        y += x
        return self.head(y.relu_())


class Tied(nn.Module):
    """A small language model, with a gated feed-forward and one table for both ends."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(203, 72)
        self.query, self.key, self.value = (nn.Linear(72, 72) for _ in range(3))
        self.gate, self.up, self.down = nn.Linear(72, 160), nn.Linear(72, 160), nn.Linear(160, 72)
        self.norm = nn.RMSNorm(72, eps=1e-6)
        self.eval()

    def forward(self, tokens):
        x = self.table(tokens)
        q, k, v = self.query(x)[:, None], self.key(x)[:, None], self.value(x)[:, None]
        x = self.norm(x + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0])
        x = x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))
        return nn.functional.linear(x, self.table.weight)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(36, 40, batch_first=True)
        self.eval()

    def forward(self, x):
        return self.lstm(x)[0]


def odd_convolutions():
    return nn.Sequential(
        nn.Conv2d(6, 15, 3, groups=3, padding=2, dilation=2),
        nn.ConvTranspose2d(15, 16, 3, 2),
        nn.Conv2d(16, 40, 2, groups=2),
        nn.Flatten(2),
        nn.Conv1d(40, 33, 5, 3, 2),
    ).eval()


# Each with what makes a batch of so many samples.
MODELS = {
    "mlp": (mlp, lambda n: torch.randn(n, 7, 300)),
    "residual": (Residual, lambda n: torch.randn(n, 3, 21, 26)),
    "tied": (Tied, lambda n: torch.randint(203, (n, 9))),
    "recurrent": (Recurrent, lambda n: torch.randn(n, 6, 36)),
    "odd convolutions": (odd_convolutions, lambda n: torch.randn(n, 6, 9, 8)),
}
