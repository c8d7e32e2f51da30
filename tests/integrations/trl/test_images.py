import datasets
import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from support.models import tiny_config
from support.training import grpo_trainer, tokenizer, train_exactly, weights

IMAGE, START, END = 93, 94, 95
TOWER = {
    **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
    **{"num_attention_heads": 1, "image_size": 4, "patch_size": 2, "initializer_range": 0.2},
}
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text or MARK }} {% endfor %}{% endfor %}"
)


def llava(words):
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 4}, crop_size=4)
    processor = transformers.LlavaProcessor(
        images,
        words,
        patch_size=2,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    tower = {**TOWER, "model_type": "clip_vision_model"}
    config = {"text_config": tiny_config(), "vision_config": tower, "vision_feature_layer": -1}
    return processor, config, IMAGE


def gemma3(words):
    images = transformers.Gemma3ImageProcessorPil(size={"height": 4, "width": 4})
    processor = transformers.Gemma3Processor(images, words, image_seq_length=4)
    tower = {**TOWER, "vision_use_head": False}
    config = {"text_config": tiny_config("gemma3_text"), "vision_config": tower}
    return processor, config | {"mm_tokens_per_image": 4}, START


def questions():
    """With one image or two, in prompts of different lengths."""
    pixels = np.random.default_rng(0).integers(0, 256, (8, 2, 6, 6, 3), dtype=np.uint8)
    return datasets.Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": "w11 w12 w13"[: 3 + 4 * (n % 3)]}],
                "images": [PIL.Image.fromarray(x) for x in pair[: 1 + n % 2]],
            }
            for n, pair in enumerate(pixels)
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kind"), [(llava, "RLOO"), (gemma3, "GRPO")])
def test_a_run_with_images_is_on_policy_and_trains_the_tower(tmp_path, family, kind):
    marks = {"image_token": f"w{IMAGE}", "boi_token": f"w{START}", "eoi_token": f"w{END}"}
    processor, settings, mark = family(tokenizer(extra_special_tokens=marks))
    processor.chat_template = TEMPLATE.replace("MARK", f"'w{mark}'")
    config = transformers.AutoConfig.for_model(family.__name__, **settings)
    config.image_token_id = IMAGE
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if "projector" in name:  # or the images would hardly count
            parameter.data.normal_(std=0.3)
    keywords = {"processing_class": processor, "train_dataset": questions()}
    trainer = grpo_trainer(model, tmp_path, trainer_keywords=keywords, kind=kind)
    before = weights(trainer)
    try:
        after = train_exactly(trainer)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    patches = next(name for name in before if "patch_embedding" in name)
    assert not torch.equal(before[patches], after[patches])
