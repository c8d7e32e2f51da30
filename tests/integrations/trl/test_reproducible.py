import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from support.engines import saved
from support.isolation import VARIABLES
from support.models import tiny
from support.serving import server
from support.training import grpo_trainer, logged
from transformers import TrainerCallback

from attnpin.distributed.pins import policy_of
from attnpin.integrations.trl import attach
from attnpin.ops.sums import OPEN
from attnpin.rl.seeds import batch_seeds

HERE = Path(__file__).parent
LOSSES = [{"loss_type": x} for x in ("dapo", "grpo", "dr_grpo", "cispo")] + [{"kind": "RLOO"}]


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def in_batches_of(size, folder, **changes):
    split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 6 // size}
    return grpo_trainer(tiny(), folder, **split | changes)


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES[:2], ids=str)
def test_micro_batches_change_no_weight(tmp_path, loss):
    trainers = [in_batches_of(size, tmp_path, **loss) for size in (6, 2)]
    for trainer in trainers:
        attach(trainer, reproducible=True).train()
    whole, split = (logged(trainer, "attnpin/weights_digest") for trainer in trainers)
    assert whole == split
    assert len(set(whole)) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_the_loss_and_its_gradient_are_trls_own(tmp_path, loss):
    found = []
    for reproducible in (True, False):
        trainer = attach(in_batches_of(2, tmp_path, max_steps=1, **loss), reproducible=reproducible)
        if reproducible:
            sampler = trainer._attnpin_attachment.sampler
        else:
            trainer._attnpin_attachment.sampler.seeds = sampler.seeds
        trainer.train()
        moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
        found.append((logged(trainer, "loss"), logged(trainer, "grad_norm"), moments))
    assert found[0][1][0] > 0
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_an_error_between_micro_batches_closes_the_block(tmp_path):
    class Failing(TrainerCallback):
        def on_substep_end(self, *args, **keywords):
            assert OPEN
            raise KeyboardInterrupt

    trainer = attach(in_batches_of(2, tmp_path), reproducible=True)
    trainer.add_callback(Failing())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert not OPEN
    assert all(x.grad is None for x in trainer.model.parameters())
    with pytest.raises(ValueError, match="attached with reproducible=True"):
        attach(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"loss_type": "bnpo"}, "loss_type='bnpo' .* Set it to 'dapo' or"),
        ({"steps_per_generation": 6}, "Leave out steps_per_generation"),
        ({"kind": "RLOO", "num_iterations": 2}, "num_iterations=2 adds over a padded row"),
        ({"trainer_keywords": {"rollout_func": print}}, "has rollout_func"),
    ],
)
def test_what_would_follow_the_ranks_is_refused_with_nothing_changed(tmp_path, changes, words):
    trainer = in_batches_of(2, tmp_path, **changes)
    with pytest.raises(ValueError, match=words):
        attach(trainer, reproducible=True)
    assert policy_of(trainer.model) is None


def test_a_seed_follows_the_prompt_the_step_and_the_samples_number_alone():
    seeds = batch_seeds(0, 3, [[1, 2], [5], [1, 2]])
    assert batch_seeds(0, 3, torch.tensor([[1, 2], [1, 2]])) == seeds[::2]
    others = batch_seeds(0, 4, [[5]]) + batch_seeds(1, 3, [[5]])
    assert len({*seeds, *others}) == 5
    assert all(0 <= seed < 2**63 for seed in seeds)


def digests(folder, ranks, *scenarios, **variables):
    command = [sys.executable, str(HERE / "reproducible_worker.py"), str(folder), *scenarios]
    shared = os.environ | VARIABLES | variables | {"PYTHONPATH": str(HERE.parents[1])}
    places = [{"WORLD_SIZE": str(ranks), "RANK": x, "LOCAL_RANK": x} for x in "012"[:ranks]]
    started = [subprocess.Popen(command, env=shared | (x if ranks > 1 else {})) for x in places]
    assert [process.wait() for process in started] == [0] * ranks
    return json.loads((folder / f"{ranks}.json").read_text())


@pytest.mark.exhaustive
def test_one_process_and_three_ranks_end_alike_and_one_resumes_the_other(tmp_path):
    saved(tmp_path)
    scenarios = "dapo", "grpo", "rloo", "fsdp", "control"
    one, three = digests(tmp_path, 1, *scenarios), digests(tmp_path, 3, *scenarios, "resumed")
    assert one.pop("control") != three.pop("control")
    assert three.pop("resumed") == one["dapo"]
    assert one == three
    assert all(len(set(found)) == len(found) - 1 for found in one.values())


@pytest.mark.exhaustive
def test_so_do_those_that_sample_in_vllm(tmp_path):
    saved(tmp_path)
    options = f"--max-model-len 32 --dtype float32 --kv-cache-memory-bytes {2**22}"
    with server(tmp_path, options) as url:
        one, two = (digests(tmp_path, n, "server", "colocated", URL=url) for n in (1, 2))
    assert one == two
    assert one["server"] == one["colocated"]
    assert len(set(one["server"])) == 3
