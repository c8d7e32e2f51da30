"""Empty stand-ins for the GPU packages that SGLang imports even on a CPU, and never calls there.

`make test-sglang` has its environment import this at start-up. A GPU needs none of it.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

ABSENT = ("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class Missing(type):
    """Any name in those packages. It can be imported and annotate, but not run."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Missing(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args, **kwargs):
        raise RuntimeError(f"{cls.__name__} is not installed; this is only a stand-in for it.")


class Empty(ModuleType):
    def __getattr__(self, name):
        return getattr(Missing(self.__name__, (), {}), name)


class Finder:
    def find_spec(self, name, path=None, target=None):
        if not any(name == each or name.startswith(f"{each}.") for each in ABSENT):
            return None
        # transformers asks once whether torchvision is there, and must be told the truth.
        asker = sys._getframe(1)
        while asker.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
            asker = asker.f_back
        is_sglang = asker.f_globals["__name__"].startswith("sglang.")
        return ModuleSpec(name, self, is_package=True) if is_sglang else None

    def create_module(self, spec):
        return Empty(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Finder())
