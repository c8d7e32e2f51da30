"""Run `main_ppo` on this machine's CPU, with a Ray of its own that reaches only loopback."""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

VARIABLES = {
    "VERL_PLATFORM": "cpu",
    "VERL_USE_EXTERNAL_MODULES": "attnpin.integrations.verl.cpu.platform",
    "VERL_ENGINE_DEVICE": "cuda",  # under which verl lists its engines
    "ATTNPIN_VLLM": "1",  # without which vLLM's CUDA wheel doesn't run here
    # Or Ray and vLLM would find their address by connecting to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "MASTER_ADDR"), "127.0.0.1"),
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    # A dozen processes share a few cores.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_register_timeout_seconds": "600",
    "OMP_WAIT_POLICY": "passive",
}
# verl's defaults are sized for a cluster.
SMALL = (
    "trainer.device=cpu",
    "trainer.logger=[console]",
    "trainer.n_gpus_per_node=2",
    "data.dataloader_num_workers=0",
    "reward.num_workers=1",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    "actor_rollout_ref.rollout.agent.num_workers=1",
    "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=256",
    "ray_kwargs.ray_init.num_cpus=64",  # only counted, as the GPUs are
    "+ray_kwargs.ray_init.num_gpus=8",
    "+ray_kwargs.ray_init.address=local",
    "+ray_kwargs.ray_init.include_dashboard=False",
    f"+ray_kwargs.ray_init.object_store_memory={2**29}",
)


def main_ppo(
    overrides: Sequence[str], variables: dict[str, str], **keywords: Any
) -> subprocess.CompletedProcess[Any]:
    """`variables` are added to this process's, and `keywords` go to `subprocess.run`."""
    with tempfile.TemporaryDirectory(prefix="ray-") as folder:
        # Even with its dashboard and statistics off, Ray asks the clouds' metadata servers where
        # it is, unless its home has this file. The workers get the real home back.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        home = f"+ray_kwargs.ray_init.runtime_env.env_vars.HOME='{Path.home()}'"
        command = [sys.executable, "-m", "verl.trainer.main_ppo", *SMALL, home, *overrides]
        own = VARIABLES | {"HOME": folder, "RAY_TMPDIR": folder}
        own |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}  # not in a home
        return subprocess.run(command, env=os.environ | variables | own, **keywords)
