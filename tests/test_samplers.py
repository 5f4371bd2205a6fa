"""PyTorch's samplers on blocks, and `generator=`."""

import os

import ferrion
import ferrion.language as hl
import pytest
import torch
import torch.nn.functional as F
from ferrion import exc

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")
WEIGHTS = torch.tensor([3.0, 0.0, 1.0, 4.0, 2.0])
ROWS = 4001


def by_rows(sample, x, out, generator):
    for r in hl.tile(x.size(0)):
        out[r, :] = sample(x[r, :], generator)
    return out


def sampled(sample, width, dtype=torch.int64, generator=None, weights=WEIGHTS, device=DEVICE, **settings):
    kernel = ferrion.kernel(by_rows, **({"autotune_effort": "none"} | settings))
    out = torch.empty(ROWS, width, dtype=dtype, device=device)
    return kernel(sample, weights.to(device).expand(ROWS, -1), out, generator).cpu()


def check_shares(tokens, wanted):
    shares = tokens.flatten().bincount(minlength=len(wanted)) / tokens.numel()
    assert (shares[wanted == 0] == 0).all()
    torch.testing.assert_close(shares, wanted / wanted.sum(), rtol=0, atol=0.03)


def test_multinomial_follows_its_weights():
    check_shares(sampled(lambda w, _: torch.multinomial(w.half(), 1), 1), WEIGHTS)
    tokens = sampled(lambda w, _: w.multinomial(6, replacement=True), 6)
    check_shares(tokens, WEIGHTS)
    check_shares(tokens[tokens[:, 0] == 3, 1:], WEIGHTS)


def test_multinomial_without_replacement():
    tokens = sampled(lambda w, _: torch.multinomial(w, 3), 3)
    assert (tokens.sort().values.diff() > 0).all()
    check_shares(tokens[:, 0], WEIGHTS)
    check_shares(tokens[tokens[:, 0] == 3, 1], WEIGHTS * (torch.arange(5) != 3))


@pytest.mark.parametrize("weights", [[1.0, -1.0], [0.0, 0.0], [1.0, float("nan")], [float("inf"), 1.0]])
def test_multinomial_refuses_what_pytorch_does(weights):
    with pytest.raises(exc.AssertionFailed, match="finite weights"):
        sampled(lambda w, _: torch.multinomial(w, 1), 1, weights=torch.tensor(weights), device="cpu")


def test_multinomial_over_a_vocabulary():
    @ferrion.kernel(autotune_effort="none")
    def pick(probabilities):
        out = torch.empty([probabilities.size(0), 1], dtype=torch.int64)
        for r in hl.grid(probabilities.size(0)):
            out[r, :] = torch.multinomial(probabilities[r, :], 1)
        return out

    probabilities = torch.zeros(151_936, device=DEVICE)
    probabilities[[7, 151_935]] = 0.5
    assert pick(probabilities.expand(24, -1)).unique().tolist() == [7, 151_935]


def test_other_distributions():
    def draw(w, _):
        parts = [w.clone().exponential_(4.0), torch.normal(w, 2.0) - w, w.clone().bernoulli_(0.2)]
        return torch.cat([*parts, F.gumbel_softmax(w.log(), hard=True)], 1)

    waits, normal, coins, hot = sampled(draw, 20, torch.float32).chunk(4, 1)
    assert waits.min() > 0
    found = torch.stack([waits.mean(), waits.std(), normal.mean(), normal.std(), coins.mean()])
    torch.testing.assert_close(found, torch.tensor([0.25, 0.25, 0, 2, 0.2]), rtol=0.02, atol=0.03)
    check_shares(hot.argmax(1), WEIGHTS)


def test_a_generator_alone_decides_the_numbers():
    def draw(w, generator):
        coins = torch.rand(w.shape, generator=generator) + w.clone().exponential_(generator=generator)
        return coins + torch.multinomial(w, 1, generator=generator)

    def run(generator, **settings):
        return sampled(draw, 5, torch.float32, generator, **settings)

    state = torch.get_rng_state()
    generator, twin = (torch.Generator(DEVICE).manual_seed(5) for _ in range(2))
    first, second = run(generator), run(generator)
    assert not torch.equal(first, second)
    torch.testing.assert_close(run(twin, config={"block_sizes": [2]}), first)
    torch.testing.assert_close(run(twin, autotune_effort="quick", autotune_budget_seconds=0.3), second)
    assert torch.equal(generator.get_state(), twin.get_state())
    assert torch.equal(torch.get_rng_state(), state)
