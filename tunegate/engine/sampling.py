"""Chooses the next token of many answers at once, on the device. The host waits only for the results.

Suffixes give a tensor's shape: B answers, S those of them that sample, V vocabulary, D the values of a digit.
"""

import math
import random
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from tunegate.engine.completion import Completion, Token

_COLDEST = 1e-5  # a lower temperature is greedy
_DIGIT_BITS = 10  # three such digits cover the bits of any float32 from 0 to 1


def next_tokens(completions: Sequence[Completion], logits_BV: Tensor) -> list[Token]:
    logprobs_BV = logits_BV.float().log_softmax(-1)
    chosen_B = _choose(completions, _only_allowed(completions, _biased(completions, logprobs_BV)))
    logprobs_B = logprobs_BV.gather(1, chosen_B[:, None])[:, 0]
    return list(map(Token, chosen_B.tolist(), logprobs_B.tolist(), _alternatives(completions, logprobs_BV)))


def _biased(completions: Sequence[Completion], scores_BV: Tensor) -> Tensor:
    size = scores_BV.shape[1]
    biases = {(row, t): bias for row, each in enumerate(completions) for t, bias in each.biases().items() if t < size}
    if not biases:
        return scores_BV
    places = torch.tensor(list(biases), device=scores_BV.device).unbind(1)
    return scores_BV.index_put(places, scores_BV.new_tensor(list(biases.values())), accumulate=True)


def _only_allowed(completions: Sequence[Completion], scores_BV: Tensor) -> Tensor:
    """The scores, with minus infinity for the tokens that a request's constraint rules out."""
    limited = {row: allowed for row, each in enumerate(completions) if (allowed := each.allowed) is not None}
    if not limited:
        return scores_BV
    is_ruled_out_BV = np.zeros(scores_BV.shape, bool)
    for row, allowed in limited.items():
        is_ruled_out_BV[row] = True
        is_ruled_out_BV[row, allowed[allowed < scores_BV.shape[1]]] = False
    return scores_BV.masked_fill(torch.tensor(is_ruled_out_BV, device=scores_BV.device), -math.inf)


def _alternatives(completions: Sequence[Completion], logprobs_BV: Tensor) -> list[tuple[tuple[int, float], ...]]:
    counts = [each.request.alternatives or 0 for each in completions]
    if not any(counts):
        return [()] * len(counts)
    values, ids = (each.tolist() for each in logprobs_BV.topk(max(counts)))
    return [tuple(zip(ids[row], values[row], strict=True))[:count] for row, count in enumerate(counts)]


def _choose(completions: Sequence[Completion], scores_BV: Tensor) -> Tensor:
    """For each row, the column with the highest score, or a sampled one if its request has a temperature."""
    sampling = [at for at, each in enumerate(completions) if each.request.temperature >= _COLDEST]
    if len(sampling) == len(completions):
        return _sample(completions, scores_BV)
    chosen_B = scores_BV.argmax(-1)
    if sampling:
        chosen_B[sampling] = _sample([completions[at] for at in sampling], scores_BV[sampling])
    return chosen_B


def _sample(completions: Sequence[Completion], scores_SV: Tensor) -> Tensor:
    """Inverse transform sampling, with a draw that depends only on the request's seed and the token's position."""

    def column(values: Iterable[float]) -> Tensor:
        return scores_SV.new_tensor(list(values))[:, None]

    def draw(completion: Completion) -> float:
        seed = completion.request.seed
        return random.Random(None if seed is None else f"{seed} {len(completion.ids)}").random()

    odds_SV = (scores_SV / column(each.request.temperature for each in completions)).softmax(-1)
    if any(each.request.top_p < 1 for each in completions):
        top_p_S1 = column(each.request.top_p if each.request.top_p < 1 else math.inf for each in completions)
        odds_SV *= odds_SV >= _least_in_nucleus(odds_SV, top_p_S1)
    cumulative_SV = odds_SV.cumsum_(-1)
    targets_S1 = column(map(draw, completions)).clamp(min=torch.finfo().eps) * cumulative_SV[:, -1:]
    return torch.searchsorted(cumulative_SV, targets_S1)[:, 0].clamp(max=odds_SV.shape[1] - 1)  # which NaN would exceed


def _least_in_nucleus(odds_SV: Tensor, top_p_S1: Tensor) -> Tensor:
    """The highest probability such that the tokens with at least that much add up to `top_p`. Ties are kept.

    This is a radix select, which spares sorting the vocabulary. Positive floats are ordered as their bits are, so each
    round fixes one more digit of the result, from a histogram of the probability mass.
    """
    radix = 2**_DIGIT_BITS
    bits_SV = odds_SV.view(torch.int32)
    least_S1 = torch.zeros_like(top_p_S1, dtype=torch.int32)
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        # The highest digit gets bin 0, as does all that is above this round's range. What is below it gets the last.
        bins_SV = (radix - 1 - ((bits_SV - least_S1) >> shift)).clamp_(0, radix)
        mass_SD = odds_SV.new_zeros(len(odds_SV), radix + 1).scatter_add_(1, bins_SV, odds_SV)[:, :radix].cumsum(1)
        is_enough_SD = (mass_SD >= top_p_S1) & (mass_SD > 0)
        least_S1 += (is_enough_SD.sum(1, keepdim=True, dtype=torch.int32) - 1).clamp_(min=0) << shift
    return least_S1.view(torch.float32)
