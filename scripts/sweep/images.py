"""Inputs with images for a small model, made without a processor."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sweep.shrinking import TEXT_TOKENS


class Picture(NamedTuple):
    """Sides count blocks of the patches that a model merges, where it lets sizes vary."""

    seed: int
    height: int
    width: int


Rows = Sequence[Sequence[Picture]]
Inputs = dict[str, Tensor]
ROWS = ([Picture(0, 2, 3), Picture(1, 1, 2)], [Picture(2, 3, 1)], [], [Picture(3, 2, 2)])


def image_inputs(model: nn.Module, rows: Rows = ROWS, side: str = "left") -> Inputs:
    """Keywords for a stock or pinned model: a padded row of text around each list of pictures.

    A row's tokens and pixels depend on its own pictures alone. Counting an image's tokens runs the
    vision tower, so pass the stock model where a pinned one might refuse that.
    """
    config = model.config
    accepted = inspect.signature(model.forward).parameters
    pixels = _convention(config, accepted)
    placeholder = config.image_token_id
    crossed = "cross_attention_mask" in accepted  # images are attended to, and aren't tokens

    def tokens(row: Sequence[Picture]) -> Tensor:
        generator = torch.Generator().manual_seed(sum(picture.seed + 1 for picture in row))

        def text(length: int) -> list[int]:
            low, high = TEXT_TOKENS.start, TEXT_TOKENS.stop
            return torch.randint(low, high, (length,), generator=generator).tolist()

        ids = text(2)
        for picture in row:
            count = 1 if crossed else _token_count(model, pixels(config, [[picture]]))
            ids += _marker(config, "start") + [placeholder] * count + _marker(config, "end")
            ids += text(1)
        return torch.tensor(ids + text(3))

    ids = [tokens(row) for row in rows]
    inputs = {
        "input_ids": pad_sequence(ids, True, padding_side=side),
        "attention_mask": pad_sequence([torch.ones_like(x) for x in ids], True, padding_side=side),
    }
    for name in ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"):
        if name in accepted:
            inputs[name] = (inputs["input_ids"] == placeholder).long()
    if config.model_type == "paligemma":  # 0 marks a bidirectional prefix, which holds the images
        suffixes = [(torch.arange(len(x)) >= len(x) - 3).long() for x in ids]
        inputs["token_type_ids"] = pad_sequence(suffixes, True, padding_side=side)
    if not any(rows):
        return inputs
    inputs |= pixels(config, rows)
    if crossed:
        tiles = inputs["aspect_ratio_mask"]
        begun = (inputs["input_ids"] == placeholder).cumsum(1)
        seen = begun[..., None] > torch.arange(tiles.shape[1])
        inputs["cross_attention_mask"] = seen[..., None] * tiles[:, None]
    return inputs


def _marker(config: Any, end: str) -> list[int]:
    ids = (getattr(config, f"{name}_{end}_token_id", None) for name in ("vision", "image"))
    return [token for token in ids if token is not None][:1]


@torch.no_grad()
def _token_count(model: Any, pixels: Inputs) -> int:
    owner = model if hasattr(model, "get_image_features") else model.base_model
    features = owner.get_image_features(**pixels, return_dict=True).pooler_output
    return sum(part.numel() // part.shape[-1] for part in features)


def _convention(config: Any, accepted: Any) -> Callable[[Any, Rows], Inputs]:
    if "image_grid_thw" in accepted:
        return _patch_grids
    if "aspect_ratio_ids" in accepted:
        return _tile_grids
    if "target_sizes" in accepted:
        return _patch_strip
    if "image_position_ids" in accepted:
        return _placed_patches
    if "spatial_shapes" in accepted:
        return _padded_patches
    if config.model_type == "granite_docling":
        return _tiles_by_row
    if "pixel_attention_mask" in accepted:
        return _images_by_row
    if hasattr(config, "image_grid_pinpoints"):
        return _tiles
    vision = getattr(config, "vision_config", None)
    if not hasattr(vision, "image_size"):
        raise ValueError(f"The sweep can't make images for {config.model_type}.")
    return _padded_images if vision.model_type == "pixtral" else _squares


def _noise(picture: Picture, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(picture.seed))


def _each(rows: Rows) -> list[Picture]:
    return [picture for row in rows for picture in row]


def _side(vision: Any) -> int:
    return vision.image_size if isinstance(vision.image_size, int) else vision.image_size[0]


def _squares(config: Any, rows: Rows) -> Inputs:
    """LLaVA and Gemma 3: every image is resized to one square."""
    side = _side(config.vision_config)
    return {"pixel_values": torch.stack([_noise(p, 3, side, side) for p in _each(rows)])}


def _patch_grids(config: Any, rows: Rows) -> Inputs:
    """Qwen-VL: the patches of all images in one list, with each image's grid."""
    vision = config.vision_config
    merge, patch = getattr(vision, "spatial_merge_size", 2), vision.patch_size
    frames = getattr(vision, "temporal_patch_size", getattr(vision, "patch_temporal", 1))
    shape: tuple[int, ...] = (3 * frames * patch**2,)
    if config.model_type in ("kimi_k25", "paddleocr_vl"):
        shape = (3, patch, patch)
    if config.model_type.startswith("inkling2"):  # its grids count blocks
        merge, shape = 1, (1, merge * patch, merge * patch, 3)
    patches = [_noise(p, p.height * p.width * merge**2, *shape) for p in _each(rows)]
    grids = [[1, p.height * merge, p.width * merge] for p in _each(rows)]
    inputs = {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids)}
    if config.model_type == "video_llama_3":
        inputs["image_merge_sizes"] = torch.full((len(grids),), merge)
    return inputs


def _patch_strip(config: Any, rows: Rows) -> Inputs:
    """MiniCPM-V: the patches of all images side by side, with each image's grid."""
    patch = config.vision_config.patch_size
    grids = torch.tensor([[p.height, p.width] for p in _each(rows)], dtype=torch.int32) * 4
    strips = [_noise(p, 1, 3, patch, 16 * p.height * p.width * patch) for p in _each(rows)]
    return {"pixel_values": torch.cat(strips, -1), "target_sizes": grids}


def _placed_patches(config: Any, rows: Rows) -> Inputs:
    """Gemma 4: a padded list of patches for each image, with their coordinates."""
    vision = config.vision_config
    merge, patch = vision.pooling_kernel_size, vision.patch_size
    if hasattr(vision, "model_patch_size"):  # no tower: a block of patches is one token
        merge, patch = 1, vision.model_patch_size
    places = [
        torch.cartesian_prod(torch.arange(p.height * merge), torch.arange(p.width * merge)).flip(1)
        for p in _each(rows)
    ]
    patches = [_noise(p, p.height * p.width * merge**2, 3 * patch**2) for p in _each(rows)]
    return {
        "pixel_values": pad_sequence(patches, True),
        "image_position_ids": pad_sequence(places, True, padding_value=-1),
    }


def _padded_patches(config: Any, rows: Rows) -> Inputs:
    """LFM2-VL: a padded list of patches for each image, with its shape."""
    merge, values = config.downsample_factor, 3 * config.vision_config.patch_size**2
    patches = [_noise(p, p.height * p.width * merge**2, values) for p in _each(rows)]
    return {
        "pixel_values": pad_sequence(patches, True),
        "pixel_attention_mask": pad_sequence([torch.ones(len(x)).long() for x in patches], True),
        "spatial_shapes": torch.tensor([[p.height, p.width] for p in _each(rows)]) * merge,
    }


def _images_by_row(config: Any, rows: Rows) -> Inputs:
    """SmolVLM and Idefics: a padded square for each image, and zeros for those a row lacks."""
    side = _side(config.vision_config)
    pixels = torch.zeros(len(rows), max(map(len, rows)), 3, side, side)
    for i, row in enumerate(rows):
        for j, p in enumerate(row):
            height, width = (min(blocks + 1, 4) * side // 4 for blocks in (p.height, p.width))
            pixels[i, j, :, :height, :width] = _noise(p, 3, height, width)
    return {"pixel_values": pixels, "pixel_attention_mask": pixels[:, :, 0] != 0}


def _tiles_by_row(config: Any, rows: Rows) -> Inputs:
    """The same, where the mask tells only which images a row has."""
    inputs = _images_by_row(config, rows)
    return inputs | {"pixel_attention_mask": inputs["pixel_attention_mask"].flatten(2).any(2)}


def _tiles(config: Any, rows: Rows) -> Inputs:
    """LLaVA-NeXT: a thumbnail and a grid of square tiles for each image."""
    side, grids = _side(config.vision_config), config.image_grid_pinpoints
    sizes = [grids[p.seed % len(grids)] for p in _each(rows)]
    tiles = [
        _noise(p, 1 + height * width // side**2, 3, side, side)
        for p, (height, width) in zip(_each(rows), sizes, strict=True)
    ]
    return {"pixel_values": pad_sequence(tiles, True), "image_sizes": torch.tensor(sizes)}


def _tile_grids(config: Any, rows: Rows) -> Inputs:
    """Mllama: each row's images, padded, and each image's tiles, padded."""
    vision = config.vision_config
    shape, side = (len(rows), max(map(len, rows)), vision.max_num_tiles), _side(vision)
    pixels, grids = torch.zeros(*shape, 3, side, side), torch.zeros(shape[:2], dtype=torch.long)
    for i, row in enumerate(rows):
        for j, p in enumerate(row):
            height, width = vision.supported_aspect_ratios[p.seed % 3]
            pixels[i, j, : height * width] = _noise(p, height * width, 3, side, side)
            grids[i, j] = p.seed % 3 + 1
    mask = pixels.flatten(3).any(3).long()
    return {"pixel_values": pixels, "aspect_ratio_ids": grids, "aspect_ratio_mask": mask}


def _padded_images(config: Any, rows: Rows) -> Inputs:
    """Pixtral: images padded to the largest, with their sizes."""
    block = config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)
    sizes = torch.tensor([[p.height, p.width] for p in _each(rows)]) * block
    pixels = torch.zeros(len(sizes), 3, *sizes.amax(0).tolist())
    for image, p, (height, width) in zip(pixels, _each(rows), sizes.tolist(), strict=True):
        image[:, :height, :width] = _noise(p, 3, height, width)
    return {"pixel_values": pixels, "image_sizes": sizes}
