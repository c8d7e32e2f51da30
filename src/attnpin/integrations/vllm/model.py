"""The model that vLLM runs: the transformers model, pinned, as a trainer holds it."""

import json
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group

from attnpin.compat import vllm as internals
from attnpin.distributed.groups import Group
from attnpin.engine.adapters import was_trained_with_images
from attnpin.engine.options import Options
from attnpin.engine.runner import Runner
from attnpin.engine.served import Served
from attnpin.integrations.vllm import loading, states
from attnpin.integrations.vllm.caches import Caches
from attnpin.kernels.context import fixed_indices
from attnpin.pinning import pin


@partial(internals.compiled, dynamic_arg_dims={"ids_T": 0, "positions_T": 0})
class Body(nn.Module):
    """What vLLM compiles. Autocast is entered outside, since vLLM can't cut a graph within it."""

    model: Any  # so that vLLM finds the weights, as sleep mode must
    runner: Runner
    caches: Caches

    def __init__(self, *, vllm_config: Any) -> None:
        super().__init__()

    def forward(self, ids_T: Tensor, positions_T: Tensor) -> Tensor:
        return self.runner.hidden(self.caches, ids_T, positions_T)


class AttnpinForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config
        options = Options.read(vllm_config.additional_config, "additional_config")
        options.check_dtypes(config.dtype, config.head_dtype)
        dummy, ranks = loading.is_dummy(vllm_config.load_config), get_tp_group()
        with_images = options.adapter is not None and was_trained_with_images(options.adapter)
        self.served = Served(
            loading.load(config, vllm_config.load_config, dummy, with_images),
            config.dtype,
            torch.empty(0, device=vllm_config.device_config.device).device,
            Group(ranks.device_group) if ranks.world_size > 1 else None,
            partial(options.pin_with, pin),
            adapter=options.adapter,
            autocast=options.autocast,
            float32_head=config.head_dtype != config.dtype,
            banned_tokens=options.banned_tokens,
            require_proof=options.require_proof,
        )
        self.served.weights.dummy = dummy
        self.body = Body(vllm_config=vllm_config)
        self.body.caches = Caches(self.served.layers)
        self.hold()
        self.connect()
        if options.adapter is not None:  # vLLM's cache of compiled code would go by its path alone
            vllm_config.additional_config["attnpin_form"] = json.dumps(self.served.form)

    @property
    def model(self) -> nn.Module:
        """As vLLM's own models have, and verl asks for."""
        return self.body

    def hold(self) -> None:
        """Take the served model, which an update may have built anew."""
        self.body.model, self.body.runner = self.served.model, self.served.runner
        internals.keep_tensors_in_place(self)

    def connect(self) -> None:
        """Give its layers their caches. Its weights must be there."""
        self.body.caches.serve(self.served.layers, self.served.autocast_dtype or self.served.dtype)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.body.model.get_input_embeddings()(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Any = None,
    ) -> Tensor:
        with self.served.autocast(), fixed_indices():
            return self.body(input_ids, positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.served.logits(hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Takes the trainer's names or a checkpoint's, in any number of calls."""
        return self.served.weights.load(weights)


class AttnpinHybridForCausalLM(AttnpinForCausalLM):
    """vLLM sizes its pages by a hybrid's states before it builds the model."""

    is_hybrid = True

    @classmethod
    def get_mamba_specs_from_config(cls, vllm_config: Any) -> list[Any]:
        config = vllm_config.model_config
        return [states.spec(shapes, config.dtype) for shapes in config.hf_config.attnpin_states]

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> Any:
        """vLLM 0.24 asks this and the next, of one state."""
        return cls._largest_state(vllm_config).shapes

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> Any:
        return cls._largest_state(vllm_config).dtypes

    @classmethod
    def _largest_state(cls, vllm_config: Any) -> Any:
        return max(cls.get_mamba_specs_from_config(vllm_config), key=lambda x: x.page_size_bytes)

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: Any) -> Any:
        return states.COPIERS
