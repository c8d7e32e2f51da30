"""What checking and selecting add to a repeated call: `python -m attnpin.bench.dispatch`.

The chosen backend's kernel is replaced by one that does nothing, so all that is timed is ours.
Index values aren't read here: `native` checks them inside its kernel.
Exits with 1 if a call through `attnpin.Attention` or a resolved policy takes over 15 microseconds.
"""

import statistics
import sys
import time
from functools import partial
from unittest import mock

import torch

import attnpin
from attnpin.backends.registry import BACKENDS
from attnpin.dispatch.environment import resolve

TARGET_MICROSECONDS = 15
ROUNDS, CALLS = 41, 250


def microseconds(call):
    start = time.thread_time()
    for _ in range(CALLS):
        call()
    return (time.thread_time() - start) / CALLS * 1e6


def main():
    q, k = torch.randn(8, 1, 9, 64), torch.randn(8, 128, 3, 64)
    kv_lens, ends = torch.full((8,), 100), torch.arange(9)
    paged = {"kv_lens": kv_lens, "block_table": torch.arange(8)[:, None]}
    packed = {"cu_seqlens_q": ends, "max_seqlen_q": 1}
    layouts = {
        "dense": (q, k, {}),
        "padded": (q, k, {"key_mask": torch.ones(8, 128, dtype=torch.bool)}),
        "cached+window": (q, k, {"kv_lens": kv_lens, "window_size": (63, 0)}),
        "packed": (q[:, 0], k[:, 0], packed),
        "paged": (q, k, paged),
        "paged+packed": (q[:, 0], k, paged | packed),
    }
    policy = attnpin.Policy(invariant=True)
    ways = {
        "attnpin.Attention": attnpin.Attention(policy, causal=True),
        "resolved policy": partial(attnpin.attention, causal=True, policy=resolve(policy)),
        "bare call": partial(attnpin.attention, causal=True, policy=policy),
    }
    calls = {
        (way, layout): partial(attend, q, k, k, **keywords)
        for way, attend in ways.items()
        for layout, (q, k, keywords) in layouts.items()
    }
    backend = BACKENDS[attnpin.explain(q, k, k, policy=policy).backend]
    with mock.patch.object(backend, "run", lambda call, request: (call.q, None)):
        rounds = [{key: microseconds(call) for key, call in calls.items()} for _ in range(ROUNDS)]
    medians = {key: statistics.median(times[key] for times in rounds) for key in calls}

    print(f"{'microseconds per call':<24}" + "".join(f"{layout:>15}" for layout in layouts))
    for way in ways:
        print(f"{way:<24}" + "".join(f"{medians[way, layout]:>15.1f}" for layout in layouts))
    worst = max(value for (way, _), value in medians.items() if way != "bare call")
    print(f"\nWorst {worst:.1f}, against a target of {TARGET_MICROSECONDS}.")
    print("A bare call has no target: it reads the environment every time.")
    return int(worst > TARGET_MICROSECONDS)


if __name__ == "__main__":
    sys.exit(main())
