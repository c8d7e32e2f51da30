"""Our patches to verl. Its classes' private methods are overridden where they are subclassed, and
the plug-in takes only the one release that those were written for."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.machinery import PathFinder, SourceFileLoader
from types import SimpleNamespace
from typing import Any


def before_validation(prepare: Callable[[Any], None]) -> None:
    """`main_ppo` has no hook between reading its config and starting Ray."""
    from verl.utils import config as module

    stock = module.validate_config

    def validate_config(config: Any, *args: Any, **keywords: Any) -> None:
        prepare(config)
        stock(config, *args, **keywords)

    module.validate_config = validate_config


def replace_trainers(by_mode: Callable[[], dict[str, Any]]) -> None:
    """`register_trainer` takes only new names, and verl reads the mode's name elsewhere too."""
    _after_import(
        "verl.trainer.ppo.v1", lambda v1: v1.trainer_base.TRAINER_REGISTRY.update(by_mode())
    )


def before_legacy_trainers(refuse: Callable[[type], None]) -> None:
    """Recipes and verl's experimental trainers derive from this one, and start its own workers."""

    def patch(module: Any) -> None:
        module.RayPPOTrainer.__new__ = staticmethod(lambda kind, *_, **__: refuse(kind))

    _after_import("verl.trainer.ppo.ray_trainer", patch)


def _after_import(wanted: str, then: Callable[[Any], None]) -> None:
    """Importing it now would bring every engine's libraries into every process of verl's."""

    class Loader(SourceFileLoader):
        def exec_module(self, module: Any) -> None:
            super().exec_module(module)
            then(module)

    def find_spec(name: str, path: Any, target: Any = None) -> Any:
        if name == wanted and (spec := PathFinder.find_spec(name, path)) is not None:
            spec.loader = Loader(name, str(spec.origin))
            return spec
        return None

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


def actor_class(remote: Any) -> Any:
    """The class under `ray.remote`, which unlike its wrapper can be subclassed."""
    inner = remote.__ray_actor_class__
    # Ray would send a class that it can't find by name as a copy, whose `super()` then fails.
    inner.__qualname__ = f"{inner.__name__}.__ray_actor_class__"
    return inner


def keep_input_dtypes(unit: Any) -> None:
    """verl has FSDP2 cast each layer's inputs, which would round a float32 rotary table."""
    state = unit._get_fsdp_state()
    state._mp_policy = replace(state._mp_policy, cast_forward_inputs=False)


def do_without_accelerator() -> None:
    """verl would name gloo twice for the CPU, and ask for pinned memory."""
    from verl.utils import distributed, fsdp_utils

    start, offload = distributed.initialize_global_process_group_ray, fsdp_utils.CPUOffloadPolicy
    distributed.initialize_global_process_group_ray = partial(start, backend="gloo")
    fsdp_utils.CPUOffloadPolicy = lambda pin_memory: offload(pin_memory=False)
