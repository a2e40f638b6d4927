"""Random PyTorch modules that treat each row by itself, made of what the primitives express."""

import random

import torch
from torch.nn import functional

WIDTH = 24
_STEPS = 14


class RandomModule:
    """Its values stay near 1. After a call, `margins` has for each row how far it was from making
    another choice in a comparison or a top-k, which rounding could then tip."""

    def __init__(self, seed):
        self._seed = seed
        self._constants = torch.randn(4096, generator=torch.Generator().manual_seed(seed))
        self.margins = None

    def __call__(self, x, positions):
        self._random, self._positions, self._gaps = random.Random(self._seed), positions, []
        values = [x]
        for step in self._random.sample(_KINDS, _STEPS):
            values.append(step(self, values[-1], self._random.choice(values[:-1] or [x.flip(1)])))
        self.margins = torch.cat([torch.ones_like(x), *self._gaps], dim=1).abs().amin(dim=1)
        return torch.cat(values[2::4], dim=1)

    def _constant(self, *shape):
        start = self._random.randrange(1024)
        return self._constants[start : start + torch.Size(shape).numel()].view(shape)

    def _runs(self, x):
        """[rows, runs, run], whose runs may be strided."""
        runs = x.unflatten(1, (-1, self._random.choice([3, 4, 6, 8])))
        return runs.mT if self._random.random() < 0.3 else runs

    def _operand(self, y):
        """A matrix, a column, a constant row or a number."""
        return self._random.choice([y, y[:, 5:6], self._constant(WIDTH), 0.7])

    def function(self, x, _):
        names = ["sin", "cos", "tanh", "erf", "neg", "abs", "sigmoid", "relu"]
        return getattr(torch, self._random.choice(names))(x) - 0.3 * x

    def activation(self, x, _):
        names = ["silu", "gelu", "mish", "elu", "softplus", "hardswish", "leaky_relu"]
        return getattr(functional, self._random.choice(names))(x)

    def function_of_positives(self, x, _):
        names = ["sqrt", "rsqrt", "log", "log1p", "reciprocal"]
        return getattr(torch, self._random.choice(names))(x.abs() + 1) + (-x.square()).exp()

    def power(self, x, y):
        return (x.abs() + 1) ** self._random.choice([-1, 0.7, y.tanh() / 2]) - 1

    def arithmetic(self, x, y):
        other = self._operand(y)
        return self._random.choice([x + other, other - x, x.tanh() * other])

    def quotient(self, x, y):
        return self._operand(y) / (x.square() + 1) + x / 2

    def bounds(self, x, y):
        return self._random.choice([x.maximum(y), x.minimum(y[:, :1]), x.clamp(-0.6, 0.8)])

    def comparison(self, x, y):
        gap = x[:, 3:4] + self._constant(1) / 2 - y[:, 7:8]
        self._gaps.append(gap)
        is_chosen = self._random.choice([gap > 0, gap <= 0, ~(gap < 0) | (self._positions == 1)])
        return torch.where(is_chosen, x, self._operand(y)) + is_chosen.float() / 4

    def position(self, x, _):
        whole = self._positions.long()
        return x * (1 + (whole // 7 % 3).float() / 4) + (whole + 1.0).log() / 9

    def reduction(self, x, _):
        runs = self._runs(x)
        name = self._random.choice(["mean", "amax", "amin", "logsumexp"])
        return (runs - getattr(runs, name)(dim=2, keepdim=True) / 2).flatten(1)

    def norm(self, x, _):
        runs = self._runs(x)
        return (runs / (runs.var(dim=2, keepdim=True) + 1).sqrt()).flatten(1)

    def softmax(self, x, y):
        return self._runs(x).softmax(dim=2).flatten(1) + y / 2

    def take(self, x, _):
        return x[:, self._random.choices(range(WIDTH), k=WIDTH)]

    def join(self, x, y):
        cut = self._random.randrange(1, WIDTH)
        pairs = torch.stack([x[:, ::2], y[:, 1::2]], dim=2).flatten(1)
        return self._random.choice([torch.cat([y[:, cut:], x[:, :cut]], dim=1), pairs])

    def write(self, x, y):
        x = x.clone()
        x[:, 4:16:2] -= y[:, :6]
        return x

    def product(self, x, _):
        matrix = self._constant(WIDTH, WIDTH) / WIDTH**0.5
        return self._random.choice([x @ matrix, torch.addmm(self._constant(WIDTH), x, matrix)])

    def top_k(self, x, y):
        scores, ids = (x[:, :6] + self._constant(6)).topk(3)
        self._gaps.append(scores[:, 1:] - scores[:, :-1])
        picked = y.gather(1, ids[:, :2]) + self._constant(6)[ids[:, :2]]
        return torch.cat([picked, x[:, 2:]], dim=1)


_KINDS = [step for name, step in vars(RandomModule).items() if not name.startswith("_")]
