"""The model that SGLang runs: the transformers model, pinned, as a trainer holds it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

import torch
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.runtime_context import get_parallel, get_server_args
from torch import Tensor, nn
from torch.nn.functional import pad

from attnpin.compat import sglang as internals
from attnpin.distributed.groups import Group
from attnpin.engine.graphs import Graphs
from attnpin.engine.options import Options
from attnpin.engine.served import Served
from attnpin.integrations.sglang.caches import Caches
from attnpin.pinning import pin


class Head(LogitsProcessor):
    """SGLang chooses the rows. Its `lm_head` is our function of them."""

    def _get_logits(
        self, hidden_TH: Tensor, lm_head: Any, metadata: Any, use_logits_buffer: bool = True
    ) -> Tensor:
        """Graphs share one buffer, or each would keep its logits."""
        return self._copy_logits_to_buffer(lm_head(hidden_TH).float(), metadata, use_logits_buffer)


class AttnpinForCausalLM(nn.Module):
    running: ClassVar[Any] = None  # a scheduler's process has one
    _direct_weight_update_error = "With ATTNPIN_SGLANG, leave out load_format='direct'."

    def __init__(self, model: Any, model_config: Any, device: Any, options: Options) -> None:
        super().__init__()
        dtype, ranks = model_config.dtype, get_parallel().tp_group
        options.check_dtypes(dtype, dtype)
        self.served = Served(
            model,
            dtype,
            torch.empty(0, device=device).device,
            Group(ranks.device_group) if ranks.world_size > 1 else None,
            partial(options.pin_with, pin),
            adapter=options.adapter,
            autocast=options.autocast,
            float32_head=get_server_args().enable_fp32_lm_head and dtype != torch.float32,
            banned_tokens=options.banned_tokens,
            require_proof=options.require_proof,
        )
        self.model = self.served.model  # so that SGLang finds the buffers, as sleeping must
        self.model_config, self.config = model_config, model_config.hf_config
        self.logits_processor = Head(self.config, skip_all_gather=True)
        internals.always_use_normaliser(self.logits_processor)
        self.is_stale = False  # the weights have changed since the cached keys were computed
        self.is_captured = self.served.device.type == "cuda"  # by SGLang; a CPU has our replays
        self.needs_graphs = False
        AttnpinForCausalLM.running = self

    def connect(self, runner: Any) -> None:
        """Give the layers their caches. The weights must be there."""
        served = self.served
        self.caches = Caches(runner, served.layers)
        self.replays = Graphs(served.model, served.device, served.group is not None)

    @torch.no_grad()
    def forward(self, ids_T: Tensor, positions_T: Tensor, batch: Any) -> Any:
        inputs = [ids_T, positions_T, batch.out_cache_loc, batch.req_pool_indices, batch.seq_lens]
        # SGLang's graphs must serve every length.
        longest = self.model_config.context_len if self.is_captured else int(batch.seq_lens.max())
        self.caches.reach(longest)
        if not batch.forward_mode.is_decode():
            hidden_TH = self._hidden(max(batch.extend_seq_lens_cpu), *inputs, batch.extend_seq_lens)
        elif not (self.is_captured or get_server_args().disable_cuda_graph):
            count = len(ids_T)
            rows = self.replays.rows_for(count, undisturbed=True)
            inputs = [pad(x, (0, rows - count)) for x in inputs]
            step = partial(self._hidden, 1)
            hidden_TH = self.replays.run(step, rows, inputs, self.caches.width)[:count]
        else:
            hidden_TH = self._hidden(1, *inputs)
        return self.logits_processor(ids_T, hidden_TH, self.served.logits, batch)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Takes the trainer's names or a checkpoint's, in any number of calls."""
        self.is_stale = True
        return self.served.weights.load(weights)

    def _hidden(self, longest: int, *inputs: Tensor) -> Tensor:
        with self.served.autocast():
            return self.caches.run(self.served.runner.hidden, longest, *inputs)


def before_pass(stock: Callable[..., Any], runner: Any, *args: Any, **keywords: Any) -> Any:
    """Graphs are captured again here, and not in the update, when the cache may be asleep."""
    model = runner.model
    if model.needs_graphs and runner.decode_cuda_graph_runner is not None:
        # PEFT copies these tokens' ids from the host in each pass, which a graph can't.
        if any(each["tokens"] for each in model.served.form.adapters.values()):
            runner.decode_cuda_graph_runner = None
        else:
            runner.init_decode_cuda_graph()
    model.needs_graphs = False
    return stock(runner, *args, **keywords)
