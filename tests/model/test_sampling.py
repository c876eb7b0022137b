import pytest
import torch

from tunegate.engine.completion import Choices, Completion, Request
from tunegate.engine.sampling import _least_in_nucleus, next_tokens


@pytest.mark.parametrize("spread", [0.01, 1, 5, 40])
def test_the_nucleus_is_the_one_that_sorting_gives(spread):
    torch.manual_seed(0)
    odds = (torch.randn(6, 500) * spread).softmax(-1)
    top_p = torch.tensor([0, 0.1, 0.5, 0.9, 0.99, torch.inf])[:, None]
    descending = odds.sort(descending=True).values
    sizes = (descending.double().cumsum(-1)[:, :-1] < top_p).sum(1, keepdim=True) + 1
    assert torch.equal(odds >= _least_in_nucleus(odds, top_p), odds >= descending.gather(1, sizes - 1))


def test_tokens_are_drawn_in_proportion_from_the_nucleus():
    completions = [Completion(Request([1], 1, temperature=1, top_p=0.7, seed=seed)) for seed in range(2000)]
    drawn = [token.id for token in next_tokens(completions, torch.tensor([0.1, 0.6, 0.1, 0.2]).log().expand(2000, -1))]
    assert (set(drawn), drawn.count(1) / 2000) == ({1, 3}, pytest.approx(0.75, abs=0.03))


def test_each_request_gets_in_a_batch_what_it_gets_alone():
    torch.manual_seed(0)
    labels = Choices([[7], [3], [20]])
    kinds = [{}, {"constraint": labels}, {"alternatives": 2}, {"alternatives": 5, "temperature": 1, "top_p": 0.5}]
    kinds += [{"constraint": labels, "temperature": 3}, {"temperature": 2}]
    completions = [Completion(Request([1], 1, seed=n, **kinds[n % 6])) for n in range(36)]
    logits = torch.randn(36, 50)
    together = next_tokens(completions, logits)
    assert together == [next_tokens([each], row[None])[0] for each, row in zip(completions, logits, strict=True)]
    assert {token.id for token in together[1::3]} == {3, 7, 20}
    assert [len(token.alternatives) for token in together[:6]] == [0, 0, 2, 5, 0, 0]
    assert together[1].logprob == logits[1].log_softmax(-1)[[3, 7, 20]].max()
