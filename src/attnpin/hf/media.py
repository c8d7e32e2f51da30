"""Images, and whatever else a model takes beside its tokens."""

from typing import Any

import torch
from torch import Tensor

from attnpin.dispatch.environment import warn

# Inputs that are `[B, S, ...]`. They are known by name, since pixels can have any shape.
_PER_TOKEN = (
    "token_type_ids",
    "mm_token_type_ids",
    "moe_mm_token_type_ids",
    "cross_attention_mask",
    "image_attention_mask",
    "image_embeds_position_mask",
)
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def placeholders(root: Any) -> list[int]:
    """The ids that stand in a prompt for a piece of an image, a video or a sound."""
    found = (getattr(root.config, name, None) for name in _PLACEHOLDERS)
    return sorted({token for token in found if isinstance(token, int)})


def is_placeholder(root: Any, ids: Tensor) -> Tensor:
    return torch.isin(ids, ids.new_tensor(placeholders(root)))


def per_token(inputs: dict[str, Any]) -> list[str]:
    return [name for name in _PER_TOKEN if inputs.get(name) is not None]


def given(inputs: dict[str, Any]) -> list[str]:
    """The inputs that hold the media themselves, or describe them."""
    others = ("position_ids", "negative_prompt_ids", "negative_prompt_attention_mask", *_PER_TOKEN)
    return [name for name, value in inputs.items() if name not in others and _has_tensors(value)]


def _has_tensors(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return any(map(_has_tensors, value))
    return isinstance(value, Tensor)


def warn_if_missing(root: Any, prompts: Tensor, inputs: dict[str, Any]) -> None:
    found = prompts[is_placeholder(root, prompts)]
    if len(found) and not given(inputs):
        warn(
            f"input_ids holds {int(found[0])}, this model's placeholder for an image, a video or a "
            "sound, but none was given, so it is read as text. Pass pixel_values, and whatever "
            "else the processor returned.",
        )


def check_per_token(name: str, value: Any, fits: bool, wanted: str) -> None:
    if not fits:
        raise ValueError(f"{name} is {tuple(value.shape)}, but must begin with {wanted}.")


def on_device(inputs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    for name in per_token(inputs):
        if not isinstance(inputs[name], Tensor) or inputs[name].ndim < 2:
            raise TypeError(
                f"{name} must be a [batch, tokens] tensor. Call the processor with "
                "return_tensors='pt'."
            )
    return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in inputs.items()}


def moved(inputs: dict[str, Any], columns_BW: Tensor, real_BW: Tensor) -> dict[str, Any]:
    """With each slot's token, and all that goes with it, taken from its column. Padding is 0."""
    rows_B1 = torch.arange(len(columns_BW), device=columns_BW.device)[:, None]
    result = {**inputs, "attention_mask": real_BW.long()}
    for name in ("input_ids", *per_token(inputs)):
        result[name] = inputs[name][rows_B1, columns_BW]
        result[name][~real_BW] = 0
    if (positions := inputs.get("position_ids")) is not None:
        positions = positions.expand(*positions.shape[:-2], *inputs["input_ids"].shape)
        result["position_ids"] = positions[..., rows_B1, columns_BW] * real_BW
    return result


def not_one_for_each_row(root: Any, inputs: dict[str, Any]) -> list[str]:
    """The media whose entries would reach the wrong rows if each were repeated where it is."""
    ids_BS = inputs["input_ids"]
    each_has_one = not placeholders(root) or is_placeholder(root, ids_BS).any(1).all()
    media = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.ndim > 1}
    return [
        name
        for name in given(media)
        if media[name].is_floating_point()
        and not (each_has_one and len(media[name]) == len(ids_BS))
    ]


def samples_per_prompt(root: Any, ids_BS: Tensor, real_BS: Tensor, inputs: dict[str, Any]) -> int:
    """How many adjacent rows share each of the prompts that `inputs` describe."""
    for name in per_token(inputs):
        return max(len(ids_BS) // max(len(inputs[name]), 1), 1)
    # Every row with a placeholder has an image. A wrong guess fails the model's own count of them.
    showing = int((is_placeholder(root, ids_BS) & real_BS).any(1).sum())
    images = len(inputs["pixel_values"]) if "pixel_values" in inputs else 0
    samples = showing // images if 0 < images < showing and showing % images == 0 else 1
    return samples if len(ids_BS) % samples == 0 else 1


def check_samples(
    root: Any, ids_BS: Tensor, real_BS: Tensor, inputs: dict[str, Any], samples: int
) -> None:
    """Each run of `samples` rows must begin alike, as far as `inputs` show where prompts end."""
    if samples == 1:
        return
    marks = is_placeholder(root, ids_BS) & real_BS
    for name in per_token(inputs)[:1]:
        marks = (ids_BS * real_BS)[:, : inputs[name].shape[1]]
    if len(marks) % samples or not torch.equal(
        marks[::samples].repeat_interleave(samples, 0), marks
    ):
        raise ValueError(
            f"{', '.join(inputs)} would serve {samples} rows of input_ids a prompt, but its "
            f"{len(marks)} rows don't repeat each prompt {samples} times. Pass them for every row."
        )


def check_placeholders(root: Any, inputs: dict[str, Any]) -> None:
    """The model would take one that was sampled for a piece of an image."""
    types_BS = inputs.get("mm_token_type_ids")
    if types_BS is None or not inputs.keys() & {"pixel_values", "pixel_values_videos"}:
        return
    stray_BS = is_placeholder(root, inputs["input_ids"]) & (types_BS == 0)
    for token in inputs["input_ids"][stray_BS][:1].tolist():
        raise ValueError(
            f"input_ids holds the placeholder {token} where mm_token_type_ids says that there is "
            "text. Keep the sampler from drawing it, as rollout does."
        )


def for_whole_rows(
    root: Any, ids_BS: Tensor, real_BS: Tensor, inputs: dict[str, Any], samples: int
) -> dict[str, Any]:
    """`inputs`, which describe some prompts, for `samples` copies of that batch, completed.

    Copying the whole batch needs no knowledge of which pixels belong to which row.
    """
    (rows, length), whole = ids_BS.shape, dict(inputs)
    for name in given(inputs) if samples > 1 else ():
        whole[name] = _copies(name, inputs[name], samples)
    for name in per_token(inputs):
        value = inputs[name]
        fits = len(value) * samples == rows and 0 < value.shape[1] <= length
        check_per_token(name, value, fits, f"input_ids' {(rows, length)}, or its prompts' shape")
        whole[name] = _completed(root, name, _copies(name, value, samples), real_BS)
    return whole


def _copies(name: str, value: Any, count: int) -> Any:
    if isinstance(value, dict):
        raise ValueError(f"{name} can't be repeated for each sample. Pass it for every row.")
    return torch.cat([value] * count) if isinstance(value, Tensor) else value * count


def _completed(root: Any, name: str, value: Tensor, real_BS: Tensor) -> Tensor:
    """With what `generate` gives to the tokens that it samples."""
    rows, covered = value.shape[:2]
    slots_P = torch.arange(covered, device=value.device)
    last = value[torch.arange(rows), (slots_P * real_BS[:, :covered]).argmax(1), None]
    if name == "token_type_ids" and root.config.model_type == "paligemma":
        last = torch.ones_like(last)  # 0 is the prefix, which sees both ways
    elif not name.endswith("attention_mask") and placeholders(root):
        last = torch.zeros_like(last)  # text
    return torch.cat([value, last.repeat_interleave(real_BS.shape[1] - covered, 1)], 1)
