"""Cut a config's stack of layers down to one layer of each kind."""

from typing import Any

Settings = dict[str, Any]

COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "num_blocks")
# Lists of layer numbers.
MEMBERS = (
    "attn_layer_indices", "cross_attention_layers", "deepstack_visual_indexes", "full_attn_idxs",
    "fullatt_block_indexes", "global_attn_indexes", "hybrid_layer_ids", "index_layers",
    "intermediate_layers_indices", "local_layer_ids", "mlp_only_layers", "moe_layers",
    "rope_scaling_layers",
)  # fmt: skip
# Layers before this number are of one kind, and the rest of another.
BOUNDS = (
    "first_k_dense_replace", "max_window_layers", "moe_layer_start_index", "num_dense_blocks",
    "num_dense_layers",
)  # fmt: skip


def fewer_layers(settings: Settings) -> Settings:
    """The settings to change, so that the first layer of each kind and the last are kept."""
    count = next((key for key in COUNTS if type(settings.get(key)) is int), None)
    depth = settings[count] if count else len(settings.get("layers_block_type") or ())
    if depth <= 2:
        return {}
    members = {key: settings[key] for key in MEMBERS if isinstance(settings.get(key), list | tuple)}
    bounds = {key: settings[key] for key in BOUNDS if type(settings.get(key)) is int}
    overrides = {int(i): own for i, own in (settings.get("per_layer_config") or {}).items()}
    columns = {
        key: value
        for key, value in settings.items()
        if isinstance(value, list | tuple) and len(value) == depth and key not in members
        if "layer" in key or depth > 8
    }
    sources = columns.pop("kv_source_layers", None)

    def kind(i: int) -> str:
        return repr(
            [
                [column[i] for column in columns.values()],
                [i in layers for layers in members.values()],
                [i < bound for bound in bounds.values()],
                overrides.get(i),
                sources and sources[i] == i,
            ]
        )

    firsts = {kind(i): i for i in reversed(range(depth))}
    kept = set(firsts.values())
    if len(kept) == 1 or kind(max(kept)) != kind(depth - 1):
        kept.add(depth - 1)
    layers = sorted(kept | {sources[i] for i in kept} if sources else kept)

    changes: Settings = {count: len(layers)} if count else {}
    changes |= {key: [column[i] for i in layers] for key, column in columns.items()}
    changes |= {key: [n for n, i in enumerate(layers) if i in members[key]] for key in members}
    changes |= {key: sum(i < bound for i in layers) for key, bound in bounds.items()}
    if overrides:
        changes["per_layer_config"] = {
            n: overrides[i] for n, i in enumerate(layers) if i in overrides
        }
    if sources:
        changes["kv_source_layers"] = [layers.index(sources[i]) for i in layers]
    return changes
