"""A whole Megatron model on two and four ranks, beside transformers' and stock Megatron's."""

import copy
import functools
import itertools
from importlib.metadata import version

import pytest
import torch
from support.megatron_runs import (
    Engine,
    batch_of,
    mesh,
    ours,
    source,
    stock,
    through_schedule,
    train,
    weights_of,
    with_optimizer,
)
from support.meshes import Launch, Scenario, scratch
from support.models import INVARIANT, VOCABULARY, sequences
from torch import distributed, nn

import attnpin
from attnpin.engine.sending import send_update
from attnpin.integrations.megatron import add_lora
from attnpin.integrations.megatron.names import held_by

ROWS = sequences(13, 70, 2, 31)
MICRO_BATCHES = [list(pair) for pair in torch.stack(sequences(*[16] * 8)).view(4, 2, 16)]
SP = {"sequence_parallel": True}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SOME = {"recompute_granularity": "selective"}
SOME["recompute_modules"] = ["core_attn", "mlp", "moe"]
if not version("megatron-core").startswith("0.16"):  # where it needs TransformerEngine
    SOME["recompute_modules"].append("layernorm")
LOSSES = {"moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.1}
SETTINGS = {"sp": SP, "full": FULL, "some": SOME, "losses": LOSSES}
_FOLDERS = itertools.count()


def settings_for(names):
    return {key: x for name in names.split() for key, x in SETTINGS[name].items()}


def equal_shares(stages, hf, packed):
    """Of this rank's logits and logprobs, those that are the pinned transformers model's."""
    keywords, laid_out = batch_of(stages[0], ROWS, packed)
    targets = laid_out([row.roll(-1) for row in ROWS])
    places = laid_out(list(torch.arange(sum(map(len, ROWS))).split(list(map(len, ROWS)))))
    real, tp = places >= 0, stages[0].pg_collection.tp
    with torch.no_grad():
        whole = torch.cat([attnpin.pin(hf, INVARIANT)(row[None]).logits[0] for row in ROWS])
    whole, shares = whole[places[real]], []

    def compare(logits):
        start = tp.rank() * logits.shape[-1]
        own = whole[:, start : start + logits.shape[-1]]
        found = attnpin.logprobs(logits.float(), targets.clamp(min=0), temperature=0.7)[real]
        pairs = [(logits[real][:, : own.shape[1]], own)]
        pairs.append((found, attnpin.logprobs(whole, targets[real], temperature=0.7)))
        shares.extend((a == b).float().mean().item() for a, b in pairs)
        return torch.zeros(()), {}

    count = 2 * stages[0].config.pipeline_model_parallel_size
    with torch.no_grad():
        step = lambda model, batch: (model(**batch[0]), compare)  # noqa: E731
        through_schedule(stages, [(keywords,)] * count, step, forward_only=True)
    assert bool(shares) == stages[-1].post_process
    return shares


def exact(_, on, family, using=""):
    with mesh(on):
        for dtype in ("float32", "bfloat16"):
            hf = source(family, dtype)
            stages = ours(hf, **settings_for(using))
            for packed in (False, True):
                assert set(equal_shares(stages, hf, packed)) <= {1}, (dtype, packed)


def stepped(build, hf, packed=False, lora=False, ddp=None, **settings):
    """What two steps do to the weights, and the gradient's norms."""
    stages = build(hf, calculate_per_token_loss=True, **settings)
    if lora:
        with_adapters(stages)
    before = weights_of(stages)
    wrapped, optimizer = with_optimizer(stages, **ddp or {})
    norms = [train(stages, wrapped, optimizer, MICRO_BATCHES, packed) for _ in range(2)]
    if ddp:
        wrapped[0].start_param_sync(force_sync=True)
    return {name: x - before[name] for name, x in weights_of(stages).items()}, norms


def with_adapters(stages):
    """They aren't zero, and are the same on any mesh."""
    for stage in stages:
        add_lora(stage, 4, alpha=6)
        for name, held in held_by(stage).items():
            if ".lora_" in name:
                generator = torch.Generator().manual_seed(sum(name.rpartition("_proj")[2].encode()))
                held.fill(0.1 * torch.randn(held.shape, generator=generator))


@functools.cache
def stock_steps(family, lora, losses):
    with mesh():
        return stepped(stock, source(family, vocab_size=104), lora=lora, **LOSSES if losses else {})


def gradients(_, on, family, using="", packed=False, lora=False, overlap=False):
    """Beside stock Megatron with data parallelism alone, which is all that its layers all take."""
    expected, norms = stock_steps(family, lora, "losses" in using)
    ddp = {"overlap_grad_reduce": True, "overlap_param_gather": True} if overlap else None
    with mesh(on):
        hf = source(family, vocab_size=104)
        found, own_norms = stepped(ours, hf, packed, lora, ddp, **settings_for(using))
    assert own_norms == pytest.approx(norms, rel=1e-4)
    assert found.keys() == expected.keys()
    for name, step in expected.items():
        assert (step.norm() > 0) == (not lora or ".lora_" in name), name
        assert (found[name] - step).norm() <= 1e-3 * step.norm(), name


def saved_and_loaded(family, first, second, lora=False):
    """Each of the two is how a model is built, and its mesh."""
    from megatron.core import dist_checkpointing

    def state(build, lora):
        stages = build(source(family), **SP if "tp" in sizes else {})
        if lora:
            with_adapters(stages)
        return stages, stages[0].sharded_state_dict()

    (build, sizes), folder = first, scratch() / str(next(_FOLDERS))
    folder.mkdir(exist_ok=True)
    with mesh(sizes):
        stages, held = state(build, lora)
        expected = weights_of(stages)
        dist_checkpointing.save(held, str(folder))
    build, sizes = second
    with mesh(sizes):
        stages, held = state(build, lora and build is ours)
        for weight in stages[0].parameters():
            weight.data.zero_()
        stages[0].load_state_dict(dist_checkpointing.load(held, str(folder)))
        found = weights_of(stages)
        assert found.keys() == {k for k in expected if build is ours or ".lora_" not in k}
        assert [name for name, x in found.items() if not torch.equal(x, expected[name])] == []
        if build is ours and not lora:
            assert set(equal_shares(stages, source(family), packed=True)) <= {1}


def checkpoints(_, on, to, family):
    saved_and_loaded(family, (stock, on), (ours, to))
    # Stock's local attention has no context parallelism, so those ranks become replicas.
    saved_and_loaded(family, (ours, on), (stock, to.replace("cp2", "")))


def checkpoints_with_adapters(_, on, to):
    saved_and_loaded("qwen3", (ours, on), (ours, to), lora=True)
    saved_and_loaded("qwen3", (ours, on), (stock, to), lora=True)


def updates(_, on, family, dtype="float32", using="", lora=False, overlap=False):
    """Every rank has an engine, whose model it then compares with, on longer rows than a proof."""
    ddp = {"overlap_grad_reduce": True, "overlap_param_gather": True} if overlap else {}
    with mesh(on):
        engine = Engine(source(family, dtype))
        stages = ours(source(family, dtype), calculate_per_token_loss=True, **settings_for(using))
        if lora:
            with_adapters(stages)
        wrapped, optimizer = with_optimizer(stages, **ddp)
        for step in range(2):
            train(stages, wrapped, optimizer, MICRO_BATCHES)
            stale = copy.deepcopy(engine.served.model)
            send_update(wrapped, lora and step > 0, lambda: engine)
            assert engine.served.weights.objection() is None
            assert set(equal_shares(stages, engine.served.model, packed=True)) <= {1}
            assert max(equal_shares(stages, stale, packed=True), default=0) < 0.5


def a_failed_update_raises_on_every_rank(_, on):
    with mesh(on):
        stages, is_first = ours(source("qwen3")), distributed.get_rank() == 0
        engine = Engine(source("qwen3", rms_norm_eps=1e-3))
        with pytest.raises(ValueError, match="rms_norm_eps: 1e-06 in the trainer"):
            send_update(stages, False, (lambda: engine) if is_first else None)
        engine = Engine(source("qwen3"))
        if stages[0].post_process:
            stages[0].decoder.final_layernorm.register_forward_hook(lambda *args: args[2] * 2)
        with pytest.raises(ValueError, match="logits differ from the trainer's"):
            send_update(stages, False, (lambda: engine) if is_first else None)
        if not is_first:
            stages[0].extra = nn.Linear(2, 2)
        with pytest.raises(ValueError, match=r"extra\.weight has no place"):
            send_update(stages, False, (lambda: engine) if is_first else None)


def split_logprobs(_, on):
    """Each argument of `logprobs`, and its gradient, beside the same on the gathered logits."""
    with mesh(on):
        (model,), ids = ours(source("qwen3")), ROWS[0][None].repeat(3, 1)
        among = torch.stack([ids, ids.roll(1), torch.full_like(ids, -1)], -1)[:, 1:]
        cases = [{"temperature": [0.5, 1.0, 2.0]}, {"sampling_mask": among}, {"banned_tokens": [0]}]
        for keywords in cases:
            found = []
            for gathers in (False, True):
                model.zero_grad()
                logits = model(ids, None, None, runtime_gather_output=gathers)
                scored = attnpin.logprobs((logits / 2)[:, :-1], ids[:, 1:], **keywords)
                scored.sum().backward()
                found.append((type(scored), scored.tolist(), model.output_layer.weight.grad))
            assert found[0][:2] == found[1][:2]
            assert torch.equal(found[0][2], found[1][2])
        split = model(ids, None, None)
        assert torch.equal(-model(ids, None, None, labels=ids), attnpin.logprobs(split, ids))
        bad = ids.index_fill(1, torch.tensor(0), 2 * VOCABULARY)
        with pytest.raises(ValueError, match="tokens holds 202"):
            attnpin.logprobs(split, bad)
        with pytest.raises(ValueError, match="input_ids holds 202"):
            model(bad, None, None)


class Adapted(nn.Module):
    """Another library's LoRA, which moves values between ranks itself. It may also add them."""

    def __init__(self, layer, adds):
        from megatron.core.tensor_parallel import ColumnParallelLinear

        super().__init__()
        self.layer, self.adds = layer, adds
        common = {"config": layer.config, "init_method": nn.init.normal_, "bias": False}
        self.down = ColumnParallelLinear(layer.input_size, 4, **common)
        self.up = ColumnParallelLinear(4, layer.output_size, **common)

    def forward(self, x):
        from megatron.core import tensor_parallel

        low = tensor_parallel.gather_from_tensor_model_parallel_region(self.down(x)[0])
        if self.adds:
            low = tensor_parallel.reduce_from_tensor_model_parallel_region(low)
        return self.layer(x)[0] + 0.01 * self.up(low)[0], None


def foreign_adapters(_, on):
    def logits(sizes, ids, adds=False):
        with mesh(sizes), torch.random.fork_rng():
            (model,) = ours(source("qwen3"))
            torch.manual_seed(0)
            for layer in model.decoder.layers:
                layer.self_attention.linear_qkv = Adapted(layer.self_attention.linear_qkv, adds)
            return model(ids[None], None, None, runtime_gather_output=True)[0, :9, :VOCABULARY]

    assert torch.equal(logits(on, ROWS[1]), logits("", ROWS[1][:9]))
    with pytest.raises(attnpin.InvarianceError, match=r"linear_qkv \(Adapted\) calls all_reduce"):
        logits(on, ROWS[0], adds=True)


def stock_differs(_, on):
    with mesh(on):
        hf = source("qwen3", vocab_size=104)
        (twin,), (model,) = stock(hf), ours(hf)
        theirs, own = (x(ROWS[1][None], None, None) for x in (twin, model))
        torch.testing.assert_close(own.as_subclass(torch.Tensor), theirs, rtol=1e-4, atol=1e-4)
        assert (own == theirs).float().mean() < 0.5


def on(ranks, function, sizes, **keywords):
    return Scenario(function, {"ranks": ranks}, {"on": sizes, **keywords})


two, four = functools.partial(on, 2), functools.partial(on, 4)
QUICK = [
    two(exact, "tp2", family="llama"),
    two(exact, "tp2 ep2 et1", family="qwen3_moe", using="sp"),
    two(exact, "cp2", family="qwen3"),
    two(gradients, "tp2", family="qwen3_moe", using="sp some", packed=True),
    two(updates, "pp2", family="llama", lora=True),
    two(stock_differs, "tp2"),
]
TWO = [
    two(exact, "pp2", family="llama"),
    two(exact, "pp2 vp2", family="mixed"),
    two(exact, "tp2", family="qwen2", using="sp"),
    two(exact, "tp2", family="mistral"),
    two(exact, "tp2", family="mixed", using="sp"),
    two(exact, "ep2", family="qwen3_moe"),
    two(gradients, "", family="llama", overlap=True),
    two(gradients, "tp2", family="llama", using="full"),
    two(gradients, "tp2", family="qwen2"),
    two(gradients, "tp2", family="qwen3", using="sp some"),
    two(gradients, "tp2", family="mistral", using="sp"),
    two(gradients, "pp2", family="llama"),
    two(gradients, "pp2 vp2", family="qwen3"),
    two(gradients, "cp2", family="qwen3", using="some", packed=True),
    two(gradients, "cp2", family="llama"),
    two(gradients, "ep2", family="qwen3_moe", using="losses", overlap=True),
    two(gradients, "tp2 ep2 et1", family="mixed", using="sp full"),
    two(gradients, "tp2", family="qwen3", lora=True, using="full"),
    two(gradients, "tp2", family="qwen3", lora=True, using="sp"),
    two(checkpoints, "tp2", to="pp2", family="llama"),
    two(checkpoints, "ep2", to="tp2", family="qwen3_moe"),
    two(checkpoints_with_adapters, "tp2", to="pp2"),
    two(updates, "tp2", family="qwen2", dtype="bfloat16", using="sp", lora=True),
    two(updates, "tp2", family="mixed", using="sp"),
    two(updates, "cp2 ep2", family="qwen3_moe", dtype="bfloat16", overlap=True),
    two(updates, "pp2 vp2", family="llama"),
    two(a_failed_update_raises_on_every_rank, "pp2"),
    two(split_logprobs, "tp2"),
    two(foreign_adapters, "tp2"),
]
FOUR = [
    four(exact, "tp2 cp2 ep2", family="qwen3_moe", using="sp"),
    four(exact, "tp2 pp2", family="llama", using="sp"),
    four(exact, "tp4", family="qwen3", using="sp"),
    four(exact, "cp4", family="qwen2"),
    four(exact, "pp2 cp2 ep2", family="mixed"),
    four(gradients, "tp2 cp2 ep2", family="qwen3_moe", using="sp full", packed=True),
    four(gradients, "tp2 pp2", family="llama", using="sp"),
    four(gradients, "tp4", family="qwen3"),
    four(gradients, "tp2", family="qwen3", using="sp", overlap=True),
    four(checkpoints, "tp2 pp2", to="cp2 ep4", family="mixed"),
    four(updates, "tp2 pp2 ep2 et1", family="qwen3_moe", using="sp"),
    four(updates, "tp4", family="qwen3", lora=True),
]
LISTS = {"QUICK": pytest.mark.slow, "TWO": pytest.mark.exhaustive, "FOUR": pytest.mark.exhaustive}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @functools.cache
    def launched(name):
        return Launch(globals()[name][0].ranks, __file__, name, tmp_path_factory.mktemp(name))

    return launched


@pytest.mark.parametrize(
    ("name", "scenario"),
    [
        pytest.param(name, scenario, marks=mark, id=scenario.name)
        for name, mark in LISTS.items()
        for scenario in globals()[name]
    ],
)
def test_on_ranks(launch, name, scenario):
    launch(name).check(scenario)
