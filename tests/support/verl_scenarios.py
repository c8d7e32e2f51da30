"""verl's workers with our engines, outside Ray. `rollout` samples in the place of vLLM."""

import json
import os
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from support import verl
from support.meshes import scratch
from support.models import INVARIANT, VOCABULARY
from support.verl import ACTOR, MODEL, ROLLOUT
from torch import distributed
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification

import attnpin
from attnpin.engine.served import Served

BANNED = range(len(verl.TOKENS), VOCABULARY)
TEMPERATURE = 0.7
FSDP = f"{ACTOR}.fsdp_config"
FLOAT32 = f"+{FSDP}.mixed_precision.param_dtype=fp32 {ROLLOUT}.dtype=float32"


def jagged(rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def configured(family, overrides):
    from omegaconf import OmegaConf

    from attnpin.integrations.verl import settings

    folder = verl.checkpoint(tempfile.mkdtemp(dir=scratch()), family)
    paths = f"{MODEL}.path={folder} critic.model.path={folder}"
    small = f"{ACTOR}.ppo_max_token_len_per_gpu=24 {ACTOR}.optim.lr=0.01"
    config = verl.config(*f"{paths} {small} {overrides}".split())
    settings.check(OmegaConf.to_container(config, resolve=True))
    return config


def worker(config, role="actor"):
    from attnpin.integrations.verl.workers import ActorWorker

    made = ActorWorker(config.actor_rollout_ref, role)
    made.init_model()
    return made


class Sampler:
    """Takes updates as an engine does, proof included."""

    step = 0

    def __init__(self, config):
        dtype = getattr(torch, config.actor_rollout_ref.rollout.dtype)
        model = AutoModelForCausalLM.from_pretrained(config.critic.model.path, dtype=dtype)
        pin = partial(attnpin.pin, policy=INVARIANT)
        self.served = Served(model, dtype, torch.device("cpu"), None, pin)

    def update(self, engine, step):
        update, _ = engine.get_per_tensor_param()
        self.served.expect(json.dumps(update.manifest._asdict()))
        self.served.load(dict(update.tensors))
        self.served.prove(json.dumps(update.proof), self.served.logits)
        engine.note_sent(step)
        self.step = step
        return update.manifest

    def draw(self):
        """Four samples, of which one has a tool's reply in it, and one is verl's padding."""
        rows = []
        for n, (given, new) in enumerate([(3, 9), (7, 4), (5, 12), (2, 1)]):
            prompt = torch.arange(given) + 5 * n + 3
            drawn = attnpin.rollout(
                self.served.model,
                prompt[None],
                max_new_tokens=new,
                temperature=TEMPERATURE,
                seeds=[n + 10 * self.step],
                banned_tokens=BANNED,
                eos_token_id=None,
            )
            ids, logprobs = drawn.input_ids[0], drawn.logprobs[0, given:]
            mask = torch.full_like(ids[given:], n != 3)
            mask[3:6] *= n != 2
            rows.append(
                {
                    "input_ids": ids,
                    "prompts": prompt,
                    "responses": ids[given:],
                    **dict.fromkeys(("loss_mask", "response_mask"), mask),
                    **dict.fromkeys(("rollout_log_probs", "old_log_probs"), logprobs * mask),
                    **dict.fromkeys(("advantages", "returns", "values"), mask * (n - 0.7)),
                }
            )
        return rows


def own_rows(engine, rows):
    return rows[engine.get_data_parallel_rank() :: engine.get_data_parallel_size()]


def batch_of(engine, rows, step=0, **settings):
    from verl.utils import tensordict_utils

    own = own_rows(engine, rows)
    fields = {name: [row[name] for row in own] for name in own[0]}
    fields |= {name: jagged(x) for name, x in fields.items() if torch.is_tensor(x[0])}
    fields["extra_fields"] = [{"min_global_steps": step}] * len(own)
    sizes = dict.fromkeys(("global_batch_size", "mini_batch_size"), len(rows))
    settings = {"temperature": TEMPERATURE, "compute_loss": False, **sizes, **settings}
    return tensordict_utils.get_tensordict(fields, settings)


def drawn_part(values, rows):
    pairs = zip(values, rows, strict=True)
    return torch.cat([x[len(row["prompts"]) - 1 : -1][row["loss_mask"] > 0] for x, row in pairs])


def sampled_part(rows):
    return torch.cat([row["rollout_log_probs"][row["loss_mask"] > 0] for row in rows])


def weights(engine):
    return [x.full_tensor().clone() for x in engine.module.parameters()]


def is_exact_over_steps(mesh, family="llama", overrides=""):
    config = configured(family, overrides)
    actor, sampler = worker(config), Sampler(config)
    engine, seen = actor.actor.engine, []
    for step in range(2):
        manifest = sampler.update(engine, step)
        assert bool(manifest.unsent) == (step > 0 and "lora_rank" in overrides)
        rows = sampler.draw()
        output = actor.compute_log_prob(batch_of(engine, rows, step, calculate_entropy=True))
        if output is not None:
            own = own_rows(engine, rows)
            assert torch.equal(drawn_part(output["log_probs"].unbind(), own), sampled_part(own))
        if manifest.adapters:  # the reference model, which must not be compared
            actor.compute_log_prob(batch_of(engine, rows, step, no_lora_adapter=True))
        actor.update_actor(batch_of(engine, rows, step, epochs=2))
        metrics = actor.attnpin_metrics()
        assert metrics["attnpin/compared"] == 2 * len(sampled_part(rows))
        assert metrics["attnpin/identical"] == 1
        seen.append(attnpin.weights_digest(sampler.served.model))
    assert seen[0] != seen[1]


def trains_as_the_stock_model_does(mesh, overrides=""):
    """Logprobs, their extras and the gradient, beside a plain pass of each row."""
    from verl.workers.utils.padding import no_padding_2_padding

    config = configured("llama", f"{FLOAT32} {overrides}")
    engine, rows = worker(config).actor.engine, Sampler(config).draw()
    names = ("log_probs", "entropy", "sum_pi_squared")

    def loss_function(model_output, data, dp_group):
        mask = data["loss_mask"].to_padded_tensor(0)
        total = sum((no_padding_2_padding(model_output[x], data) * mask).sum() for x in names)
        return total * data["dp_size"], {}

    extras = {f"calculate_{name}": True for name in names[1:]}
    batch = batch_of(engine, rows, max_token_len_per_gpu=20, return_model_output=True, **extras)
    with engine.train_mode(zero_grad_on_exit=False):
        found = engine.forward_backward_batch(batch, loss_function)["model_output"]

    stock, expected = AutoModelForCausalLM.from_pretrained(config.critic.model.path), []
    for row in rows:
        ids = row["input_ids"]
        every = (stock(ids[None]).logits[0, :, : BANNED[0]] / TEMPERATURE).log_softmax(-1)
        chosen = every.gather(1, ids.roll(-1)[:, None])[:, 0]
        expected.append((chosen, -(every.exp() * every).sum(1), (2 * every).exp().sum(1)))
    own = own_rows(engine, rows)
    for name, figures in zip(names, zip(*expected, strict=True), strict=True):
        wanted = drawn_part(own_rows(engine, figures), own)
        torch.testing.assert_close(drawn_part(found[name].unbind(), own), wanted, atol=2e-5, rtol=0)
    drawn_part(map(sum, expected), rows).sum().backward()
    for ours, theirs in zip(engine.module.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad, atol=1e-4, rtol=1e-4)


def tells_a_mismatch_from_staleness(mesh):
    from attnpin.integrations.verl.settings import Options

    config = configured("llama", "")
    actor, sampler = worker(config), Sampler(config)
    engine = actor.actor.engine
    sampler.update(engine, 4)
    rows, before = sampler.draw(), weights(engine)
    first = rows[0]["rollout_log_probs"] = rows[0]["rollout_log_probs"].clone()
    first[0] = first[0].nextafter(torch.tensor(0.0))
    for call in (actor.compute_log_prob, actor.update_actor):  # bypass_mode runs only the second
        with pytest.raises(attnpin.InvarianceError, match="At step 5, 1 of 22 logprobs differ"):
            call(batch_of(engine, rows, 4))
    assert all(map(torch.equal, before, weights(engine)))
    assert actor.attnpin_metrics()["attnpin/identical"] == 21 / 22
    actor.compute_log_prob(batch_of(engine, rows, 3))
    assert actor.attnpin_metrics() == {"attnpin/compared": 0}
    actor.attnpin_configure(Options(on_mismatch="warn"))
    with pytest.warns(UserWarning, match="1 of 22"):
        actor.compute_log_prob(batch_of(engine, rows, 4))
    with pytest.raises(attnpin.InvarianceError, match="must return response_logprobs"):
        actor.compute_log_prob(batch_of(engine, rows, 4).exclude("rollout_log_probs"))
    for row in rows:
        row["multi_modal_inputs"] = {"pixel_values": torch.zeros(1)}
    with pytest.raises(attnpin.InvarianceError, match="serves only text"):
        actor.compute_log_prob(batch_of(engine, rows, 4))


def has_a_reference_equal_to_the_first_sampler(mesh):
    config = configured("llama", "")
    rows, reference = Sampler(config).draw(), worker(config, "ref")
    engine = reference.ref.engine
    found, own = reference.compute_ref_log_prob(batch_of(engine, rows)), own_rows(engine, rows)
    assert torch.equal(drawn_part(found["log_probs"].unbind(), own), sampled_part(own))


def critic_of(config):
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.config import TrainingWorkerConfig
    from verl.workers.utils.losses import value_loss

    from attnpin.integrations.verl.workers import ModelWorker

    given = omega_conf_to_dataclass(config.critic)
    parts = {"model_config": given.model, "engine_config": given.engine}
    parts |= {"optimizer_config": given.optim, "checkpoint_config": given.checkpoint}
    critic = ModelWorker(TrainingWorkerConfig(model_type="value_model", **parts))
    critic.reset()
    critic.set_loss_fn(partial(value_loss, config=given))
    return critic


def has_an_invariant_critic(mesh, overrides=""):
    config = configured("llama", f"+critic.fsdp.mixed_precision.param_dtype=fp32 {overrides}")
    critic, rows = critic_of(config), Sampler(config).draw()
    engine = critic.engine
    stock = AutoModelForTokenClassification.from_pretrained(config.critic.model.path, num_labels=1)
    stock.load_state_dict({k: x.full_tensor() for k, x in engine.module.state_dict().items()})

    def values(tokens):
        batch = batch_of(engine, rows, max_token_len_per_gpu=tokens)
        return engine.infer_batch(batch)["model_output"]["values"].values()

    found = values(100)
    expected = [stock(row["input_ids"][None]).logits.flatten() for row in own_rows(engine, rows)]
    torch.testing.assert_close(found, torch.cat(expected), atol=2e-5, rtol=0)
    assert torch.equal(values(17), found)
    critic.train_mini_batch(batch_of(engine, rows, max_token_len_per_gpu=17))
    assert not torch.equal(values(100), found)


def trains_reproducibly(mesh, overrides="", resumed=False):
    """Each launch leaves digests and losses behind, which must all be the same."""
    from attnpin.integrations.verl.settings import Options

    terms = f"{ACTOR}.use_kl_loss=True {ACTOR}.entropy_coeff=0.1"
    config = configured("llama", f"+attnpin.reproducible=True data.seed=0 {terms} {overrides}")
    sampler, found = Sampler(config), []
    rows = [row | {"ref_log_prob": row["old_log_probs"] * 0.9} for row in sampler.draw()]
    tokens = {"max_token_len_per_gpu": config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu}
    for role, trained in (("actor", worker(config).actor), ("critic", critic_of(config))):
        trained.attnpin_configure(Options(reproducible=True))
        batch = partial(batch_of, trained.engine, rows, calculate_entropy=True, **tokens)
        folder = Path(os.environ["SHARED_FOLDER"], role)
        if resumed:
            trained.load_checkpoint(str(folder))
        else:
            trained.train_mini_batch(batch())
        if not folder.exists():
            distributed.barrier()
            trained.save_checkpoint(str(folder))
        before, output = trained.attnpin_digest(), trained.train_mini_batch(batch())
        assert trained.attnpin_digest() != before
        found += [before, trained.attnpin_digest()]
        if output is not None:
            (loss,) = output["metrics"]["loss"]
            assert _first(folder / "loss", loss) == pytest.approx(loss, rel=1e-5)
    if distributed.get_rank() == 0:
        assert _first(folder / "digests", found) == found


def _first(path, value):
    if not path.exists():
        path.write_text(json.dumps(value))
    return json.loads(path.read_text())


def resumes_from_a_checkpoint(mesh):
    contents = f"{ACTOR}.checkpoint.save_contents=[model,optimizer,extra,hf_model]"
    config, folder = configured("llama", contents), scratch() / "saved"
    first, second, rows = worker(config), worker(config), Sampler(config).draw()
    first.update_actor(batch_of(first.actor.engine, rows))
    first.save_checkpoint(str(folder))
    second.load_checkpoint(str(folder))
    exported = AutoModelForCausalLM.from_pretrained(folder / "huggingface", dtype=torch.float32)
    assert all(map(torch.equal, exported.parameters(), weights(first.actor.engine)))
    for actor in (first, second):
        actor.update_actor(batch_of(actor.actor.engine, rows))
    assert all(map(torch.equal, weights(first.actor.engine), weights(second.actor.engine)))
    distributed.barrier()
