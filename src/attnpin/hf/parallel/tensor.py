"""Which of a transformers model's weights are split across ranks, and where values are gathered.

Any linear layer can be split by its outputs if they are gathered at once. To leave heads or MLP
columns split until the next layer, as the model's own plan does, the code between must treat each
on its own. That is taken on trust only for the model types that the tests hold to it.
"""

import re
from collections import Counter
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from attnpin.distributed import marks, tensor
from attnpin.distributed.groups import Group
from attnpin.hf.parallel.keys import attending_through, for_all_sharers, with_one_rotary_key
from attnpin.hf.parallel.plans import Plan, is_layer
from attnpin.hf.parallel.tested import SPLIT_HEADS
from attnpin.invariance.refusals import describe

_TP = ("tp",)
_COLUMN, _ROW = "colwise", "rowwise"
_LATENT = "mla_kv_a_proj"
_IN_A_BLOCK = {_COLUMN, _ROW, "replicated_with_grad_allreduce", _LATENT, None}
# In a split block: the norms of each head, and latent attention's layers before the heads.
_ON_HEADS = re.compile(r"(q|query|k|key|v)_(layer)?norm")
_BEFORE_HEADS = re.compile(r"(q|kv)_a_\w+|k_rope_only_layernorm|indexer")
_WIDTHS = ("v_head_dim", "head_dim", "head_size")  # of a head; an MLP has none
# For model types whose own plan leaves attention out.
_ATTENTION = {
    **{f"layers.*.self_attn.{name}": _COLUMN for name in ("q_proj", "k_proj", "v_proj", "sinks")},
    "layers.*.self_attn.o_proj": _ROW,
}
_MORE = {"gpt_oss": _ATTENTION}


def split_weights(plan: Plan, root: Any, group: Group) -> None:
    splitter = _Splitter(plan, root, group)
    for name, model in root.named_modules():
        if isinstance(model, PreTrainedModel):
            splitter.follow_plan(name, model)
    splitter.split_large_layers()
    splitter.split_vocabulary()


def _projections(module: nn.Module) -> list[Any]:
    """The layers that make this one's outputs: itself, or under LoRA its base and each B."""
    layers: list[Any] = [module]
    if "lora_B" in module._modules:
        layers = [module.base_layer, *module.get_submodule("lora_B").children()]
    return layers if all(type(layer) in (nn.Linear, Conv1D) for layer in layers) else []


def _shape(layer: Any) -> tuple[int, int]:
    """Outputs, then inputs."""
    base = _projections(layer)[0]
    return base.weight.shape[:: -1 if isinstance(base, Conv1D) else 1]


class _Splitter:
    def __init__(self, plan: Plan, root: Any, group: Group) -> None:
        self.plan, self.root, self.group = plan, root, group
        self.settled: set[nn.Module] = set()
        self.uses = Counter(p for _, p in root.named_parameters(remove_duplicate=False))

    def follow_plan(self, prefix: str, model: Any) -> None:
        kind = model.config.model_type
        if model.base_model is not model:
            return
        styles = (model.config.base_model_tp_plan or {}) | _MORE.get(kind, {})
        trusted = kind in SPLIT_HEADS and type(model).__module__.startswith("transformers.")
        for name, parent in model.named_modules():
            pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)
            keys = (*parent._modules, *parent._parameters)
            roles = {key: styles.get(f"{pattern}.{key}".lstrip(".")) for key in keys}
            roles = {key: role for key, role in roles.items() if getattr(parent, key) is not None}
            label = describe(f"{prefix}.{name}".strip("."), parent)
            if trusted and {_COLUMN, _ROW} <= set(roles.values()) <= _IN_A_BLOCK:
                self._split_block(label, parent, roles)
            for key, role in roles.items():
                child = parent._modules.get(key)
                if child is not None and role and role.startswith("embedding"):
                    self._split_table(child)
                elif child is not None and role and (_COLUMN in role or _ROW in role):
                    self._split_alone(child)

    def split_large_layers(self) -> None:
        """Those that the plan leaves out, or all of them if there is no plan."""
        for layer in filter(is_layer, self.root.modules()):
            for module in layer.modules():
                if _projections(module) and min(_shape(module)) >= self.plan.config.hidden_size:
                    self._split_alone(module)

    def split_vocabulary(self) -> None:
        table, head = self.root.get_input_embeddings(), self.root.get_output_embeddings()
        table = getattr(table, "base_layer", table)
        layers = [] if head is None else _projections(head)
        weight = getattr(table, "weight", None)
        if layers and layers[0].weight is weight:  # tied: both split it by its rows, or neither
            self.uses[weight] -= 1
            if not (self._can_split(head) and self._split_table(table)):
                return
        self._split_table(table)
        self._split_alone(head, last=True)

    def _split_block(self, label: str, parent: Any, roles: dict[str, str | None]) -> None:
        """Columns stay split, as heads or an MLP's units, until a row gathers them."""
        group = self.group
        members = {key: getattr(parent, key) for key, r in roles.items() if r in (_COLUMN, _ROW)}
        layers = {key: m for key, m in members.items() if isinstance(m, nn.Module)}
        if not all(map(self._can_split, layers.values())):
            return
        shared = None
        if width := next(filter(None, (getattr(parent, name, None) for name in _WIDTHS)), None):
            row = next(layer for key, layer in layers.items() if roles[key] == _ROW)
            shared = self._split_heads(label, parent, _shape(row)[1] // width)
        for key, member in members.items():
            if key not in layers:  # one value for each head
                self.plan.split(member, 0, _TP, group.chunks(len(member)), group.rank)
                continue
            sizes = self._split(member)
            if roles[key] == _ROW:
                inputs = group.chunks(_shape(member)[1])
                self.plan.add(member, partial(tensor.gathering_input, group, inputs))
                self.plan.add(member, partial(tensor.gathering_output, group, sizes, False))
            elif shared and key in ("k_proj", "v_proj"):
                self.plan.add(member, partial(tensor.sharing_heads, group, sizes, shared))
        self._mark_heads(parent, roles, shared)
        self.settled.update(parent.modules())

    def _mark_heads(self, parent: Any, roles: dict[str, str | None], shared: int | None) -> None:
        """Nothing but the split layers may bring a whole tensor to a rank's own heads."""
        group, settings = self.group, self.plan.settings
        sharers = group.size // shared if shared else 1
        is_latent = _LATENT in roles.values() and hasattr(parent, "qk_rope_head_dim")
        for key, role in roles.items():
            member = getattr(parent, key)
            weights = [member] if isinstance(member, nn.Parameter) else list(member.parameters())
            if not weights or (is_latent and _BEFORE_HEADS.fullmatch(key)):
                continue
            if role in (_COLUMN, _ROW):
                # A rank's part of a shared head's weight must lie in the head that it attends to.
                is_covered = not (shared and key[0] in "kv" and _shape(member)[0] % group.size)
            elif is_covered := bool(_ON_HEADS.fullmatch(key)):
                settings.append((member, marks.HEADS, key[0] == "q" or group.rank % sharers == 0))
            if not is_covered:
                reason = f'has {key}, whose gradient would be a sum over the "tp" ranks'
                settings.append((parent, marks.OBJECTION, reason))
        if shared or is_latent:
            sharing = partial(for_all_sharers, group, shared) if shared else None
            attend = sharing or partial(with_one_rotary_key, group)
            settings.append((parent, marks.STEPS, partial(attending_through, attend)))

    def _split_heads(self, label: str, parent: Any, heads: int) -> int | None:
        """The number of key heads, if they are fewer than the ranks."""
        ranks, keys = self.group.size, heads // getattr(parent, "num_key_value_groups", 1)
        if heads % ranks or (keys % ranks and ranks % keys):
            fit = [n for n in range(1, heads + 1) if not (heads % n or (keys % n and n % keys))]
            raise ValueError(
                f"{label} has {heads} query heads and {keys} key heads, which {ranks} "
                f'"tp" ranks can\'t share evenly. Make "tp" one of {fit}.'
            )
        self.plan.heads[parent] = heads // ranks
        if keys >= ranks:
            return None
        self.plan.settings.append((parent, "num_key_value_groups", heads // ranks))
        return keys

    def _can_split(self, module: nn.Module | None) -> bool:
        layers = [] if module is None or module in self.settled else _projections(module)
        return bool(layers) and all(self.uses[p] == 1 for m in layers for p in m.parameters())

    def _split(self, module: nn.Module) -> list[int]:
        sizes, rank = self.group.chunks(_shape(module)[0]), self.group.rank
        for layer in _projections(module):
            dim = int(isinstance(layer, Conv1D))
            self.plan.split(layer.weight, dim, _TP, sizes, rank)
            steps = partial(tensor.completing_input, self.group, dim, sizes)
            self.plan.settings.append((layer, marks.STEPS, steps))
            if layer.bias is not None:
                self.plan.split(layer.bias, 0, _TP, sizes, rank)
            if isinstance(layer, Conv1D):
                self.plan.settings.append((layer, "nf", sizes[rank]))
        self.settled.update(module.modules())
        return sizes

    def _split_alone(self, module: Any, last: bool = False) -> None:
        if self._can_split(module):
            sizes = self._split(module)
            self.plan.add(module, partial(tensor.gathering_output, self.group, sizes, last))

    def _split_table(self, table: Any) -> bool:
        if table in self.settled or not _is_table(table) or self.uses[table.weight] > 1:
            return False
        sizes = self.group.chunks(len(table.weight))
        if min(sizes) == 0:
            return False
        self.plan.split(table.weight, 0, _TP, sizes, self.group.rank)
        self.plan.add(table, partial(tensor.looking_up, self.group, sizes))
        self.settled.add(table)
        return True


def _is_table(module: Any) -> bool:
    """An embedding that only looks its rows up, and perhaps scales them."""
    kind = type(module)
    scaled = kind.__module__.startswith("transformers.") and "ScaledWordEmbedding" in kind.__name__
    return (kind is nn.Embedding or scaled) and module.max_norm is None and not module.sparse
