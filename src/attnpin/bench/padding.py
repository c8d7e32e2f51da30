"""What padding costs: `python -m attnpin.bench.padding [--backend NAME] [--device cuda]`.

Times causal attention over a batch that is half padding beside the same tokens packed, turn and
turn about. Exits with 1 if the padded batch takes over 1.15 times as long.
"""

import argparse
import statistics
import sys
import time

import torch

import attnpin

TARGET = 1.15
LENGTHS = (1024, 896, 640, 512, 512, 256, 192, 64)  # half of 8 x 1,024
HEADS, HEAD_DIM = 8, 64


def step(qkv, training, **keywords):
    """A function that runs one call, and its backward pass if `training`, and returns seconds."""
    qkv = [x.detach().requires_grad_(training) for x in qkv]
    upstream = torch.randn_like(qkv[0])
    synchronize = torch.cuda.synchronize if upstream.is_cuda else lambda: None

    def timed():
        start = time.perf_counter()
        out = attnpin.attention(*qkv, causal=True, **keywords)
        if training:
            torch.autograd.grad(out, qkv, upstream)
        synchronize()
        return time.perf_counter() - start

    return timed


def compare(side, training, options):
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    qkv = torch.randn(3, len(LENGTHS), max(LENGTHS), HEADS, HEAD_DIM).to(options.device, dtype)
    real = (torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]).to(options.device)
    real = real.flip(1) if side == "left" else real
    packed = [attnpin.unpad(x, real, tight=True) for x in qkv]
    layout = {"cu_seqlens_q": packed[0].cu_seqlens, "max_seqlen_q": packed[0].max_seqlen}
    steps = (
        step(qkv, training, key_mask=real, policy=options.backend),
        step([x.values for x in packed], training, policy=options.backend, **layout),
    )
    with attnpin.record() as calls:
        steps[0]()
    steps[1]()
    rounds = [[timed() for timed in steps] for _ in range(options.rounds)]
    padded_s, packed_s = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(padded / packed for padded, packed in rounds)
    return calls[0].backend, padded_s * 1e3, packed_s * 1e3, ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=41)
    options = parser.parse_args()
    print(
        f"{'padding':<9}{'pass':<18}{'backend':<12}{'padded ms':>10}{'packed ms':>11}{'ratio':>7}"
    )
    worst = 0.0
    for side in ("left", "right"):
        for training in (False, True):
            backend, padded, packed, ratio = compare(side, training, options)
            work = "forward, backward" if training else "forward"
            print(f"{side:<9}{work:<18}{backend:<12}{padded:>10.1f}{packed:>11.1f}{ratio:>7.2f}")
            worst = max(worst, ratio)
    print(f"\nWorst {worst:.2f}, against a target of {TARGET}.")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
