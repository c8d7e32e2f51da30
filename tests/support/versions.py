"""A pytest plug-in for `scripts/versions.py`: skips the tests that older libraries can't serve."""

import re
from importlib.metadata import version

import pytest
from packaging.version import Version

# A package, a version of it that is known to suffice, what it brings, and the tests' ids.
NEEDS = [
    ("transformers", "5.27", "indexers that can be pinned", "deepseek_v32|glm_moe_dsa|indexer"),
    ("transformers", "5.27", "`cache=` in a model's own call", "one_that_the_model_filled"),
    ("transformers", "5.27", "activation_checkpointing_enable", "same_under_checkpointing"),
    ("transformers", "5.27", "a rotary table made with no product", "only_the_first_decoding_step"),
    ("transformers", "5.27", "images encoded before sampling", "rows_own_images|one_image_each"),
    ("transformers", "5.27", "experts chosen by `auto`", "set_experts_implementation-auto"),
    ("peft", "0.22", "two adapters on parameters", "two_adapters_on_experts"),
    ("torch", "2.13", "an Inductor that keeps the bits", "inductor_keeps_eager_bits"),
]


def _older(package, than):
    return Version(version(package)) < Version(than)


def pytest_collection_modifyitems(items):
    for package, enough, feature, pattern in NEEDS:
        for item in items if _older(package, enough) else ():
            if re.search(pattern, item.name):
                item.add_marker(pytest.mark.skip(reason=f"needs {package} {enough}: {feature}"))
