"""The chunked scans, on inputs that are hard for their algebra."""

import numpy as np
import pytest
import torch

from aotpack.builder import ops
from aotpack.targets.tpu.build.lowerings import LOWERINGS

ROWS, HEADS, WIDTH = 200, 2, 8


def both_ways(op, counts, **arguments):
    """The lowering's results and the reference's, for new requests of so many rows."""
    starts = torch.tensor([0, *counts]).cumsum(0).int()[:, None]
    requests = {
        "query_starts": starts,
        "context_lengths": starts.diff(dim=0),
        "state_slots": torch.arange(len(counts)).int()[:, None],
    }
    state = torch.zeros(1, len(counts), HEADS * WIDTH * WIDTH, dtype=torch.float64)
    doubles = {name: x.double() for name, x in arguments.items()}
    expected = ops.OPS[op].body(**doubles, **requests, state=state, layer=0, key_dim=WIDTH)
    tables = {0: np.zeros((len(counts), HEADS, WIDTH, WIDTH), np.float32)}
    arrays = {name: x.numpy() for name, x in (arguments | requests).items()}
    result = LOWERINGS[op](None, **arrays, state=tables, layer=0, key_dim=WIDTH)
    return (np.asarray(result), np.ravel(tables[0])), (expected.numpy(), state.ravel().numpy())


def normal(width, seed):
    return torch.randn(ROWS, width, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("beta", [1.0, 1.9])
def test_the_delta_rule_is_stable_for_a_repeated_token(beta):
    """A series of powers would sum terms of 1e18 here."""
    gates = {"log_decay": torch.zeros(ROWS, HEADS), "beta": torch.full((ROWS, HEADS), beta)}
    inputs = {"v": normal(16, 0), "q": normal(8, 1), "k": normal(8, 2)[:1].repeat(ROWS, 1)}
    for result, expected in zip(*both_ways("gated_delta", [ROWS], **inputs, **gates), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4)


def ssd_inputs():
    inputs = {"x": normal(16, 0), "keys": normal(8, 1), "queries": normal(8, 2)}
    return inputs | {"steps": normal(HEADS, 3).abs() / 10, "rates": -torch.ones(HEADS)}


def test_a_huge_decay_costs_later_tokens_no_digits():
    inputs = ssd_inputs()
    inputs["steps"][3::64], inputs["x"][3::64] = 1e5, 0
    for result, expected in zip(*both_ways("ssd_recurrence", [70, 130], **inputs), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_request_gets_no_nan_from_its_neighbours():
    inputs = ssd_inputs()
    for name in ("x", "keys", "queries", "steps"):
        inputs[name][70:135] = torch.nan
    (result, _), (expected, _) = both_ways("ssd_recurrence", [70, 65, 1, 64], **inputs)
    assert np.isfinite(expected).all(axis=1).sum() == 135
    np.testing.assert_allclose(result, expected, atol=1e-5)
