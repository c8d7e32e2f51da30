"""Put our trainers in the place of verl's, in a process that has opted in."""

from typing import Any

from omegaconf import OmegaConf

from attnpin.compat import verl as internals
from attnpin.records.errors import InvarianceError


def register() -> None:
    internals.before_validation(_prepare)
    internals.replace_trainers(_trainers)
    internals.before_legacy_trainers(_refuse)


def _prepare(config: Any) -> None:
    """Before Ray starts. A cluster that already runs lacks this process's variables."""
    from attnpin.integrations.verl import settings

    settings.check(OmegaConf.to_container(config, resolve=True))
    variable = "ray_kwargs.ray_init.runtime_env.env_vars.ATTNPIN_VERL"
    OmegaConf.update(config, variable, "1", force_add=True)


def _trainers() -> dict[str, Any]:
    from attnpin.integrations.verl import trainer

    return {"sync": trainer.synchronous, "colocate_async": trainer.ColocateAsync}


def _refuse(kind: type) -> None:
    raise InvarianceError(
        f"ATTNPIN_VERL is on, but {kind.__name__} would sample and train without attnpin. Run "
        "verl.trainer.main_ppo with trainer.use_v1=True, or unset ATTNPIN_VERL."
    )
