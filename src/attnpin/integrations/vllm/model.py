"""The model that vLLM runs: the transformers model, pinned, as a trainer holds it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.distributed import get_tp_group

from attnpin.distributed.pins import policy_of
from attnpin.hf.layout import KEYWORD, Layout
from attnpin.integrations.vllm import internals, loading, states
from attnpin.integrations.vllm.caches import Caches
from attnpin.integrations.vllm.detection import Detector, detect
from attnpin.integrations.vllm.manifest import Manifest
from attnpin.integrations.vllm.options import Options
from attnpin.integrations.vllm.receiving import Weights
from attnpin.kernels.indices import fixed_indices
from attnpin.pinning import pin
from attnpin.records.errors import InvarianceError
from attnpin.records.policy import Policy
from attnpin.rl.head import Head


def _hidden(model: Any, engine: Any, ids_T: Tensor, positions_T: Tensor) -> Tensor:
    output = model.base_model(
        input_ids=ids_T[None].long(),
        position_ids=positions_T[None],
        use_cache=False,
        **{KEYWORD: Layout(engine=engine, ranks_BS=positions_T[None])},
    )
    return output[0][0]


# Ahead-of-time compiling would skip the trace, in which the pin checks every operator.
@support_torch_compile(dynamic_arg_dims={"ids_T": 0, "positions_T": 0}, use_aot_compile=False)
class Body(nn.Module):
    """What vLLM compiles. Autocast is entered outside, since vLLM can't cut a graph within it."""

    model: Any
    caches: Caches

    def __init__(self, *, vllm_config: Any) -> None:
        super().__init__()

    def forward(self, ids_T: Tensor, positions_T: Tensor) -> Tensor:
        return _hidden(self.model, self.caches, ids_T, positions_T)


class AttnpinForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.vllm_config, options = vllm_config, Options.of(vllm_config)
        self.body = Body(vllm_config=vllm_config)
        self._load(dummy=loading.is_dummy(vllm_config.load_config))
        self.weights.start_with(options, vllm_config.model_config.head_dtype)
        self._place()
        self._pin(options.lock)
        self.body.caches = Caches(self._detect())
        if options.adapter is not None:  # vLLM's cache of compiled code would go by its path alone
            vllm_config.additional_config["attnpin_structure"] = self.weights.structure
        internals.keep_tensors_in_place(self)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.body.model.get_input_embeddings()(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Any = None,
    ) -> Tensor:
        with self._autocast(), fixed_indices():
            return self.body(input_ids, positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        with self._autocast():
            return self.head(hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Takes the trainer's own names, in any number of calls."""
        self.weights.load(weights)

    def expect(self, manifest: Manifest) -> None:
        policy, before = policy_of(self.body.model), self.weights.structure
        try:
            if self.weights.is_split and not self.weights.has_adapters(manifest.adapters):
                self._start_again(manifest)
            self.weights.expect(manifest)
        finally:
            if self.weights.structure != before:
                pin(self.body.model, policy)
                self.body.caches.serve(self._detect())
                internals.keep_tensors_in_place(self)

    def _start_again(self, manifest: Manifest) -> None:
        """Adapters must be there before a model is split."""
        if manifest.adapters_only:
            raise ValueError(
                "An engine with tensor parallelism takes a new kind of adapter only with all the "
                "weights. Leave out adapters_only this once."
            )
        self.weights.check_all_but_adapters(manifest)
        self._load(dummy=True)
        self.weights.replace_adapters(manifest.adapters)
        self._place()

    def _load(self, dummy: bool) -> None:
        config = self.vllm_config
        self.body.model = loading.load(config.model_config, config.load_config, dummy)
        self.weights = Weights(self.body.model, config.model_config.dtype, dummy)

    def _place(self) -> None:
        self.body.model.eval().requires_grad_(False)
        if get_tp_group().world_size > 1:
            self.weights.split(get_tp_group().device_group)
        self.body.model.to(self.vllm_config.device_config.device)
        self.weights.index()

    def _pin(self, lock: str | None) -> None:
        policy = policy_of(
            pin(self.body.model, None if lock else Policy(invariant=True), lock=lock)
        )
        if policy is None or not policy.invariant:
            raise InvarianceError(
                f"{lock} was written without invariant=True, so no engine can equal its model. "
                "Pin the model with Policy(invariant=True), and write the lock file again."
            )

    def _detect(self) -> Detector:
        model = self.body.model
        self.head = Head(model, model)
        with self._autocast():
            return detect(model, lambda *step: self.head(_hidden(model, *step)), self.weights.dtype)

    def _autocast(self) -> torch.autocast:
        device, on = self.vllm_config.device_config.device_type, self.weights.autocast
        # Its cache would keep an adapter's cast copy past an update.
        return torch.autocast(device, self.weights.dtype if on else None, on, cache_enabled=False)


class AttnpinHybridForCausalLM(AttnpinForCausalLM):
    """vLLM sizes its pages by a hybrid's states before it builds the model."""

    is_hybrid = True

    @classmethod
    def get_mamba_specs_from_config(cls, vllm_config: Any) -> list[Any]:
        config = vllm_config.model_config
        return [states.spec(shapes, config.dtype) for shapes in config.hf_config.attnpin_states]
