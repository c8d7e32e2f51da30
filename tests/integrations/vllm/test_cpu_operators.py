import torch

from attnpin.integrations.vllm.cpu.operators import gumbel_sample


def test_draws_follow_the_softmax_across_blocks_of_the_vocabulary():
    count, tokens = 4000, torch.tensor([0, 63, 64, 65, 149])
    chances = torch.tensor([0.1, 0.3, 0.05, 0.35, 0.2])
    logits = torch.full((150,), -torch.inf).index_put((tokens,), chances.log() + 7)
    rows, positions = torch.arange(count) % 2, torch.arange(count) // 2
    drawn = gumbel_sample(logits.expand(count, -1), rows, torch.ones(2), torch.arange(2), positions)
    counts = torch.bincount(drawn, minlength=150)[tokens]
    assert counts.sum() == count
    torch.testing.assert_close(counts / count, chances, rtol=0, atol=0.025)
    assert not torch.equal(drawn[::2], drawn[1::2])  # the two seeds
