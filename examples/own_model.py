"""A small GPT in plain PyTorch, made exact by one call. Needs neither transformers nor a download.

The model knows nothing of attnpin. It is sampled a token at a time with a cache of its own, and
then scores the same tokens in one pass, as a trainer would.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

import attnpin


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm_1, self.norm_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, cache: dict | None) -> Tensor:
        q, k, v = self.qkv(self.norm_1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if cache is not None:
            if self in cache:
                k, v = (torch.cat(pair, 2) for pair in zip(cache[self], (k, v), strict=True))
            cache[self] = k, v
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape == k.shape)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm_2(x))


class GPT(nn.Module):
    def __init__(self, vocabulary: int = 96, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(64, width)
        self.blocks = nn.ModuleList(Block(width, heads=4) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids: Tensor, cache: dict | None = None, start: int = 0) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device) + start)
        for block in self.blocks:
            x = block(x, cache)
        return self.head(self.norm(x))


@torch.no_grad()
def sample(model: nn.Module, ids: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The prompts with their completions, and the logprob that each new token was drawn with."""
    cache: dict = {}
    logprobs, seen = [], 0
    for _ in range(steps):
        logits = model(ids[:, seen:], cache, seen)[:, -1]
        token = torch.multinomial(logits.softmax(-1), 1)
        logprobs.append(attnpin.logprobs(logits, token[:, 0]))
        seen, ids = ids.shape[1], torch.cat([ids, token], 1)
    return ids, torch.stack(logprobs, 1)


def share_identical(model: nn.Module, steps: int = 24) -> float:
    ids, sampled = sample(model, torch.randint(96, (4, 8)), steps)
    trained = attnpin.logprobs(model(ids)[:, :-1], ids[:, 1:])[:, -steps:]
    return (trained == sampled).float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    model = GPT()
    print(f"stock:  {share_identical(model):.0%} of logprobs are identical")
    attnpin.pin(model, attnpin.Policy(invariant=True))
    print(f"pinned: {share_identical(model):.0%} of logprobs are identical\n")
    print(attnpin.verify(model, torch.randint(96, (3, 20))))


if __name__ == "__main__":
    main()
