"""Top-p (nucleus) sampling over a whole vocabulary, without sorting it.

A token is in the nucleus if the likelier tokens hold less than `p` of the probability. So draw a token, and
keep it if that is so. If not, draw again among the likelier ones. Each draw is accepted with a chance of at
least `p`, so most rows need one.
"""

import ferrion
import ferrion.language as hl
import torch


def draw(logits, row, temperature, floor, generator):
    """A token whose logit is above `floor`. Each waits an exponential time, and the first one wins."""
    best, token = hl.full([], float("-inf")), hl.zeros([], dtype=torch.int64)
    for t in hl.tile(logits.size(1)):
        values = logits[row, t].float()
        waits = torch.empty_like(values).exponential_(generator=generator)
        scores = torch.where(values > floor, values / temperature - waits.log(), float("-inf"))
        top, position = scores.max(0)
        token = torch.where(top > best, t.begin + position, token)
        best = torch.maximum(best, top)
    return token


def share_above(logits, row, temperature, floor):
    """The probability of the tokens whose logits are above `floor`."""
    peak, above, total = floor / temperature, hl.zeros([]), hl.zeros([])
    for t in hl.tile(logits.size(1)):
        values = logits[row, t].float()
        new_peak = torch.maximum(peak, values.amax() / temperature)
        weights, decay = torch.exp(values / temperature - new_peak), torch.exp(peak - new_peak)
        above = above * decay + torch.where(values > floor, weights, 0.0).sum()
        total, peak = total * decay + weights.sum(), new_peak
    return above / total


@ferrion.kernel
def top_p(logits: torch.Tensor, p: float, temperature: float, generator: torch.Generator) -> torch.Tensor:
    tokens = torch.empty([logits.size(0)], dtype=torch.int64)
    for row in hl.grid(logits.size(0)):
        floor = hl.full([], float("-inf"))
        while True:
            token = draw(logits, row, temperature, floor, generator)
            tokens[row] = token
            floor = logits[row, token].float()
            if not share_above(logits, row, temperature, floor) > max(p, 0.0):
                break
    return tokens


def main(device: str) -> None:
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.randn(1, 151_936, device=device, generator=generator) * 6
    tokens = top_p(logits.expand(200, -1), 0.7, 1.0, generator)

    ordered, order = logits[0].softmax(0).sort(descending=True)
    kept = ordered * (ordered.cumsum(0) - ordered <= 0.7)
    wanted = torch.zeros_like(kept).scatter(0, order, kept / kept.sum())
    assert (wanted[tokens] > 0).all()
    assert (tokens.bincount(minlength=len(wanted)) / len(tokens) - wanted).abs().max() < 0.12


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
