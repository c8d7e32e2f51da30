"""A pytest plug-in for `scripts/versions.py`: skips the tests that older libraries can't serve."""

import re
from importlib.metadata import PackageNotFoundError, version

import pytest
from packaging.version import Version

_HELPERS = "built_on_the_same_helper|layer_that_does_more|helper_that_computes"
_CHECKPOINTING = "same_under_checkpointing|checkpoints_two_passes"
_IMAGE_MASKS = r"window_that_the_model_composes|fill_in_positions_first\[paligemma"
# A package, a version of it that is known to suffice, what it brings, and the tests' ids.
NEEDS = [
    ("transformers", "5.27", "indexers that can be pinned", "deepseek_v32|glm_moe_dsa|indexer"),
    ("transformers", "5.25", "`cache=` in a model's own call", "one_that_the_model_filled"),
    ("transformers", "5.25", "mixers that call helpers", _HELPERS),
    ("transformers", "5.25", "recurrent states that can be taken back", "a_draft_takes"),
    ("transformers", "5.23", "activation_checkpointing_enable", _CHECKPOINTING),
    ("transformers", "5.17", "a Falcon-H1 that passes keywords on", "falcon_h1"),
    ("transformers", "5.15", "an OLMo hybrid on the common cache", "olmo_hybrid"),
    ("transformers", "5.14", "a static cache for hybrids", r"ways_to_generate\[settings0"),
    ("transformers", "5.13", "RecurrentGemma on the attention interface", "recurrent_gemma"),
    ("transformers", "5.13", "a DeepSeek router that PEFT can adapt", "lora-deepseek_v3"),
    ("transformers", "5.8", "checkpoints in Nemotron-H", "checkpointing_and_threads.*nemotron_h"),
    ("transformers", "5.9", "images' masks made of known parts", _IMAGE_MASKS),
    ("transformers", "5.27", "a rotary table made with no product", "only_the_first_decoding_step"),
    ("transformers", "5.27", "images encoded before sampling", "rows_own_images|one_image_each"),
    ("transformers", "5.27", "experts chosen by `auto`", "set_experts_implementation-auto"),
    (
        "kernels",
        "0.19",
        "hub kernels; old transformers can't be imported beside it",
        "a_hub_kernel",
    ),
    ("peft", "0.22", "two adapters on parameters", "two_adapters_on_experts"),
    ("torch", "2.13", "None, not zeros, as an unused DTensor's gradient", "packs-cp2"),
    ("torch", "2.13", "an Inductor that keeps the bits", "inductor_keeps_eager_bits"),
]


def _older(package, than):
    try:
        return Version(version(package)) < Version(than)
    except PackageNotFoundError:
        return True


def pytest_collection_modifyitems(items):
    for package, enough, feature, pattern in NEEDS:
        for item in items if _older(package, enough) else ():
            if re.search(pattern, item.name):
                item.add_marker(pytest.mark.skip(reason=f"needs {package} {enough}: {feature}"))
