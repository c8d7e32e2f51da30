"""The public call, as a function and as a module."""

import inspect
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from attnpin.compat.torch import DisableTorchFunction
from attnpin.dispatch import routing
from attnpin.dispatch.arguments import checked_call, checked_default
from attnpin.dispatch.enclosing import enclosing_pin
from attnpin.dispatch.environment import PolicyLike, resolve
from attnpin.dispatch.selection import Decision


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window_size: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    key_mask: Tensor | None = None,
    kv_lens: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    return_lse: bool = False,
    policy: PolicyLike = None,
) -> Any:
    """Scaled dot-product attention, on the first backend that `policy` permits and that fits.

    Query i stands at key position `i + (K - Q)`, K being its own sequence's length. A query that
    sees no key gives zeros.

    Args:
        q: `[B, Q, H, D]`, or `[Tq, H, D]` with `cu_seqlens_q`.
        k: `[B, K, Hkv, D]`, `[Tk, Hkv, D]` with `cu_seqlens_q`, or `[pages, page_size, Hkv, D]`
            with `block_table`. `Hkv` divides `H`.
        v: as `k`, with any last dimension.
        causal: hide the keys after each query.
        window_size: `(left, right)`, inclusive; -1 or `None` is unlimited.
        scale: multiplies `q . k`; `D ** -0.5` by default.
        softcap: turns each score into `softcap * tanh(score / softcap)`.
        sinks: `[H]`; adds `exp(sink)` to each softmax denominator.
        alibi_slopes: `[H]` or `[B, H]`; adds `-slope * |distance|` to each score.
        mask: boolean, true where a key is visible; broadcasts to `[B, H, Q, K]`.
        bias: added to the scores; broadcasts to `[B, H, Q, K]`.
        dropout_p: the probability of dropping each weight. Applies in any gradient mode.
        key_mask: `[B, K]`, true or 1 for a real key. Padding acts as if removed.
        kv_lens: `[B]`, the slots in use, the new tokens included.
        block_table: `[B, max_pages]`, each sequence's pages. Needs `kv_lens`; has no gradients.
        cu_seqlens_q: `[B + 1]`, the boundaries of packed queries, from 0.
        cu_seqlens_k: those of packed keys; `cu_seqlens_q` by default.
        max_seqlen_q: an upper bound on the lengths of packed queries.
        max_seqlen_k: the same for keys.
        return_lse: also return the scores' log-sum-exp, float32, `[B, H, Q]` or `[H, Tq]`.
        policy: a `Policy`, a backend's name, or a list of names.

    Returns:
        `out`, shaped as `q` with `v`'s last dimension, or `(out, lse)`.

    Raises:
        BackendError: no permitted backend fits.
    """
    arguments = (
        q,
        k,
        v,
        causal,
        window_size,
        scale,
        softcap,
        sinks,
        alibi_slopes,
        mask,
        bias,
        dropout_p,
        key_mask,
        kv_lens,
        block_table,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        return_lse,
    )
    return _run(arguments, {}, policy)


def _run(arguments: tuple[Any, ...], keywords: dict[str, Any], policy: PolicyLike) -> Any:
    pin = enclosing_pin()
    if pin is not None:
        if not is_compiling():
            pin.attended = True
        with DisableTorchFunction():
            return _run(arguments, keywords, pin.policy_for(policy))
    call = checked_call(*arguments, **keywords)
    result = routing.run(call, resolve(policy))
    return result if call.return_lse else result[0]


KEYWORDS = tuple(inspect.signature(attention).parameters)[3:]
_SHOWN = ("backends", "exclude", "deterministic", "invariant")


def explain(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Decision:
    """Which backend `attention` would run with the same arguments, and why not the others."""
    _check_keywords("explain", keywords)
    policy = resolve(keywords.pop("policy", None))
    return routing.explain(checked_call(q, k, v, **keywords), policy)


class Attention(nn.Module):
    """`attention` with its own policy and default keywords, which `forward`'s override.

    The environment is read here, once. A default that is an `nn.Parameter`, such as learnable
    `sinks`, is trained and saved; any other tensor moves with the module. A default `dropout_p`
    applies in training mode only.
    """

    def __init__(self, policy: PolicyLike = None, **defaults: Any) -> None:
        super().__init__()
        _check_keywords("Attention", defaults)
        self.policy = policy
        defaults = {name: checked_default(name, x) for name, x in defaults.items() if x is not None}
        self.defaults = {name: x for name, x in defaults.items() if not isinstance(x, Tensor)}
        self.tensor_names = tuple(name for name in defaults if name not in self.defaults)
        for name in self.tensor_names:
            if isinstance(defaults[name], nn.Parameter):
                self.register_parameter(name, defaults[name])
            else:
                self.register_buffer(name, defaults[name], persistent=False)

    @property
    def policy(self) -> Any:
        """The `Policy`, with what variables supplied. Assigning reads the environment anew."""
        return self.resolved.policy

    @policy.setter
    def policy(self, policy: PolicyLike) -> None:
        self.resolved = resolve(policy)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
        merged = self.defaults | keywords
        for name in self.tensor_names:
            if name not in keywords:
                merged[name] = getattr(self, name)
        if "dropout_p" in merged and not self.training and "dropout_p" not in keywords:
            del merged["dropout_p"]
        policy = merged.pop("policy", None)
        try:
            return _run((q, k, v), merged, self.resolved if policy is None else policy)
        except TypeError:
            _check_keywords("Attention.forward", keywords)
            raise

    def extra_repr(self) -> str:
        asked = {name: getattr(self.resolved, name) for name in _SHOWN}
        shown = {name: value for name, value in asked.items() if value} | self.defaults
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())


def _check_keywords(caller: str, keywords: dict[str, Any]) -> None:
    for name in keywords:
        if name not in KEYWORDS:
            raise TypeError(
                f"{caller}() got an unexpected keyword argument {name!r}. "
                f"It takes those of attention(): {', '.join(KEYWORDS)}."
            )
