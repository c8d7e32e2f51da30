"""What a parallelized model must do, as scenarios for `support.meshes`."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from support.meshes import mesh_of, scratch
from support.models import (
    INVARIANT,
    assert_same_tensors,
    packed,
    padded,
    pinned,
    sequences,
    tiny,
    tiny_config,
    with_lora,
)
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._pytree import tree_leaves

import attnpin
from attnpin.hf.parallel import shard_for_inference

# Twelve query heads fit 2, 3 and 4 ranks. The MLP's 104 columns and the 101 tokens don't.
HEADS = {"num_attention_heads": 12, "num_key_value_heads": 12}
# Replicas get different numbers of rows and tokens, and stop sampling at different steps.
PROMPTS = [sequences(11, 3, 6), sequences(4, 9)]
NEW_TOKENS = [4, 2]


def size(mesh, name):
    return mesh[name].size() if name in mesh.mesh_dim_names else 1


def replica(mesh):
    return mesh.get_local_rank("dp") if "dp" in mesh.mesh_dim_names else 0


def settings(mesh, family):
    if size(mesh, "tp") != 3 or family == "gpt2":  # which has no plan, so its heads stay whole
        return {}
    keys = 6 if family == "deepseek_v3" else 3
    return {"num_attention_heads": 6, "num_key_value_heads": keys}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def held(model):
    return sum(getattr(p, "to_local", lambda p=p: p)().numel() for p in model.parameters())


def sample(model, index=0):
    prompts = padded(PROMPTS[index], "left")
    seeds = range(len(PROMPTS[index]))
    return attnpin.rollout(model, **prompts, max_new_tokens=NEW_TOKENS[index], seeds=seeds)


def scored(model, drawn):
    return attnpin.score(model, drawn.input_ids, drawn.attention_mask) * drawn.completion_mask


def take_gradients(model):
    found = {n: whole(p.grad) for n, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def assert_close_gradients(found, expected, rounding=2e-5):
    """Against the largest of each, since a gradient is a sum whose terms cancel."""
    assert expected
    assert found.keys() == expected.keys()
    largest = max(gradient.abs().max() for gradient in expected.values())
    for name, gradient in expected.items():
        scale = gradient.abs().max() + 0.01 * largest
        assert (found[name] - gradient).abs().max() <= rounding * scale, name


def trains(mesh, family, dtype="float32", lora=False, checkpointed=None, pin_last=False, **changes):
    """Tokens and logprobs are one process's, and gradients too but for rounding, over two steps."""

    def build():
        model = tiny(family, getattr(torch, dtype), **settings(mesh, family) | changes)
        if checkpointed is not None:
            model.gradient_checkpointing_enable({"use_reentrant": checkpointed == "reentrant"})
        if lora:
            targets = ["q_proj", "k_proj", "o_proj", "up_proj", "down_proj", "lm_head"]
            model = with_lora(model, target_modules=targets if lora is True else lora)
        return model.train()

    alone = attnpin.pin(build(), INVARIANT)
    if pin_last:
        model = attnpin.pin(attnpin.parallelize(build(), mesh), INVARIANT)
    else:
        model = attnpin.parallelize(attnpin.pin(build(), INVARIANT), mesh)
    assert model.state_dict().keys() == alone.state_dict().keys()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    replicas, mine = size(mesh, "dp"), replica(mesh)

    expected = [sample(alone, index) for index in range(replicas)]
    drawn = sample(model, mine)
    assert all(map(torch.equal, drawn, expected[mine]))
    (sum(scored(alone, each).sum() for each in expected) / replicas).backward()
    runs = []
    for _ in range(2):
        model.zero_grad()
        values = scored(model, drawn)
        assert torch.equal(values, drawn.logprobs)
        values.sum().backward()
        runs.append({n: whole(p.grad) for n, p in model.named_parameters() if p.grad is not None})
    assert all(torch.equal(runs[0][name], runs[1][name]) for name in runs[0])
    assert_close_gradients(runs[0], take_gradients(alone), 2e-5 if dtype == "float32" else 0.06)

    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    squares = sum(gradient.double().square().sum() for gradient in runs[0].values())
    assert float(whole(norm)) == pytest.approx(float(squares.sqrt()), rel=0.02)
    optimizer.step()
    with torch.no_grad():
        for single, shared in zip(alone.parameters(), model.parameters(), strict=True):
            single.copy_(whole(shared))
        values = scored(model, drawn)
        assert torch.equal(values, scored(alone, drawn))
        assert not torch.equal(values, drawn.logprobs)


def packs(mesh, family):
    """Documents, the model's own loss, recorded outputs, and the gradient of an input."""
    alone = pinned(family, **settings(mesh, family))
    model = attnpin.parallelize(pinned(family, **settings(mesh, family)), mesh)
    batch = packed(sequences(7, 2, 10))
    ids = batch.pop("input_ids")
    batch |= {"labels": ids, "use_cache": False, "output_hidden_states": True}
    if "moe" in family:
        batch["output_router_logits"] = True
    outputs, slopes = [], []
    for each in (alone, model):
        embeds = alone.get_input_embeddings()(ids).detach().requires_grad_()
        outputs.append(each(inputs_embeds=embeds, **batch))
        (outputs[-1].loss + outputs[-1].hidden_states[1].square().mean()).backward()
        slopes.append(take_gradients(each) | {"input": embeds.grad})
    first, second = (tree_leaves(dict(output)) for output in outputs)
    assert len(first) == len(second) > 3
    assert all(map(torch.equal, first, second))
    assert_close_gradients(slopes[1], slopes[0])


def as_one_process(mesh, model_type):
    """For any type: a padded pass, its gradients, and decoding."""
    from sweep.building import build

    alone, model = (attnpin.pin(build(model_type), INVARIANT) for _ in range(2))
    attnpin.parallelize(model, mesh)
    drawn = sample(alone)
    assert all(map(torch.equal, sample(model), drawn))
    values = [scored(each, drawn) for each in (alone, model)]
    assert torch.equal(*values)
    sum(values).sum().backward()
    assert_close_gradients(take_gradients(model), take_gradients(alone), 1e-4)


def sees_images(mesh, model_type):
    """Only the first replica has any."""
    from sweep.building import build
    from sweep.images import image_inputs

    batches = [image_inputs(build(model_type)), padded(sequences(9, 12))][: size(mesh, "dp")]
    alone, model = (attnpin.pin(build(model_type), INVARIANT) for _ in range(2))
    expected = [attnpin.score(alone, **batch) for batch in batches]
    found = attnpin.score(attnpin.parallelize(model, mesh), **batches[replica(mesh)])
    assert torch.equal(found, expected[replica(mesh)])
    (found.sum() + sum(values.sum() for values in expected) / len(batches)).backward()
    found, expected = take_gradients(model), take_gradients(alone)
    assert_close_gradients({name: found[name] for name in expected}, expected, 1e-4)


def trains_a_float32_head(mesh):
    alone, model = (pinned(dtype=torch.bfloat16) for _ in range(2))
    for each in (alone, model):
        each.lm_head.float()
    drawn = sample(attnpin.parallelize(model, mesh), replica(mesh))
    values = scored(model, drawn)
    assert torch.equal(values, drawn.logprobs)
    assert torch.equal(values, scored(alone, drawn))
    values.sum().backward()
    assert model.lm_head.weight.grad.dtype == torch.float32


def encodes(mesh):
    """A model with no plan, whose head shares its weight and its bias."""
    config, batch = tiny_config("bert"), padded(sequences(9, 4))
    torch.manual_seed(0)
    alone = attnpin.pin(transformers.AutoModelForMaskedLM.from_config(config).eval(), INVARIANT)
    model = attnpin.parallelize(copy.deepcopy(alone), mesh)
    logits = [each(**batch).logits for each in (alone, model)]
    assert torch.equal(*logits)
    sum(logits).square().sum().backward()
    assert_close_gradients(take_gradients(model), take_gradients(alone))


def works_unpinned(mesh, family):
    """Equal to the stock model within rounding, with its own attention and its own experts."""
    stock, batch = tiny(family), padded(sequences(9, 12))
    model = attnpin.unpin(attnpin.parallelize(pinned(family), mesh))
    for each in (stock, model):
        output = each(**batch, labels=batch["input_ids"], use_cache=False)
        output.loss.backward()
    torch.testing.assert_close(output.logits, stock(**batch).logits)
    assert_close_gradients(take_gradients(model), take_gradients(stock))


def all_reduce_differs(mesh):
    """The control: the same pinned kernels, with `down_proj` split by its inputs as is usual."""
    alone, model, group = pinned(), pinned(), mesh.get_group()

    def own(x):
        return x.chunk(group.size(), -1)[group.rank()].contiguous()

    def add_up(module, args, output):
        with torch._C.DisableTorchFunction():
            distributed.all_reduce(output, group=group)

    for layer in model.model.layers:
        down = layer.mlp.down_proj
        down.weight = torch.nn.Parameter(own(down.weight.detach()))
        down.register_forward_pre_hook(lambda module, args: own(args[0]))
        down.register_forward_hook(add_up)
    drawn = sample(alone)
    with torch.no_grad():
        values = scored(model, drawn)
    torch.testing.assert_close(values, drawn.logprobs)
    assert not torch.equal(values, drawn.logprobs)


def holds_its_share(mesh, family, **changes):
    model = pinned(family, **settings(mesh, family) | changes)
    before = held(model)
    attnpin.parallelize(model, mesh)
    assert held(model) < 1.15 * before / mesh.size()
    stored = sum(p.to_local().untyped_storage().nbytes() for p in model.parameters())
    assert stored < 1.15 * 4 * before / mesh.size()  # and not as views of the whole


def saved_for_backward(model, ids):
    weights = {getattr(p, "to_local", lambda p=p: p)().data_ptr() for p in model.parameters()}
    saved = {}

    def note(tensor):
        with torch._C.DisableTorchFunction():
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model.model(input_ids=ids, use_cache=False)
    assert output.last_hidden_state.requires_grad
    return sum(count for address, count in saved.items() if address not in weights)


def holds_its_share_of_activations(mesh):
    model, ids = pinned(num_hidden_layers=4, **HEADS), sequences(120)[0][None]
    before = saved_for_backward(model, ids)
    # Attention's result is kept once by heads and once by tokens, and the last norm sees them all.
    assert saved_for_backward(attnpin.parallelize(model, mesh), ids) < 1.25 * before / mesh.size()


def moves_between_meshes(mesh, to, family):
    """Weights, optimizer and lock go from one mesh to another, whose model was never whole."""
    folder = scratch() / f"{family} {mesh.mesh_dim_names} {to}"
    model = attnpin.parallelize(pinned(family, tie_word_embeddings=True), mesh)
    optimizer = torch.optim.Adam(model.parameters())
    scored(model, sample(model, replica(mesh))).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    checkpoint.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    attnpin.write_lock(model, folder / "run.lock")
    distributed.barrier()

    with torch.device("meta"):
        config = tiny_config(family, tie_word_embeddings=True)
        other = transformers.AutoModelForCausalLM.from_config(config)
    attnpin.parallelize(other, mesh_of(**{part[:2]: int(part[2:]) for part in to.split()}))
    assert all(p.is_meta for p in other.parameters())
    other.to_empty(device="cpu")
    assert other.lm_head.weight is other.model.embed_tokens.weight
    resumed = torch.optim.Adam(other.parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(other, resumed), strict=True))
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(
        other, resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    attnpin.pin(other, lock=folder / "run.lock")
    assert all(map(torch.equal, sample(other), sample(model)))
    for old, new in zip(model.parameters(), other.parameters(), strict=True):
        first, second = optimizer.state[old]["exp_avg"], resumed.state[new]["exp_avg"]
        assert torch.equal(whole(first), whole(second))

    single = pinned(family, tie_word_embeddings=True)
    with pytest.raises(attnpin.InvarianceError):
        attnpin.pin(single, lock=folder / "run.lock")
    checkpoint.load({"model": single.state_dict()}, checkpoint_id=folder, no_dist=True)
    attnpin.pin(single, lock=folder / "run.lock")


def fills_in_a_meta_model(mesh):
    """From a folder of safetensors, and back to one. Copies that are drawn apart are caught."""
    if distributed.get_rank() == 0:
        tiny().save_pretrained(scratch() / "whole")
    distributed.barrier()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_config())
    attnpin.parallelize(attnpin.pin(model, INVARIANT), mesh)
    with pytest.raises(ValueError, match="still on the meta device"):
        model(torch.tensor([[5, 6]]))
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.to_local().detach().fill_(distributed.get_rank() == 1)
    with pytest.raises(ValueError, match="copies of a weight differ"):
        model(torch.tensor([[5, 6]]))
    reader = checkpoint.HuggingFaceStorageReader(str(scratch() / "whole"))
    checkpoint.load(model.state_dict(), storage_reader=reader)
    assert all(map(torch.equal, sample(model), sample(pinned())))
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    model.save_pretrained(
        scratch() / "again", state_dict=get_model_state_dict(model, options=options)
    )
    distributed.barrier()
    again = transformers.AutoModelForCausalLM.from_pretrained(scratch() / "again")
    assert_same_tensors(again.state_dict(), tiny().state_dict())


def in_every_mode(mesh):
    """Autocast, inference mode, adapters off, and all that `verify` tries."""
    alone, model = pinned("gpt_oss"), attnpin.parallelize(pinned("gpt_oss"), mesh)
    with torch.autocast("cpu", dtype=torch.bfloat16), torch.inference_mode():
        drawn = sample(model)
        assert all(map(torch.equal, drawn, sample(alone)))
        assert torch.equal(scored(model, drawn), drawn.logprobs)
    model = attnpin.parallelize(with_lora(pinned()), mesh)
    with model.disable_adapter():
        assert all(map(torch.equal, sample(model), sample(pinned())))
    assert attnpin.verify(attnpin.parallelize(pinned(), mesh))


def compiles_in_pieces(mesh):
    alone, ids = pinned(num_hidden_layers=1), sequences(9)[0][None]
    model = attnpin.compile(attnpin.parallelize(copy.deepcopy(alone), mesh))
    logits = [each(ids, use_cache=False).logits for each in (alone, model)]
    assert torch.equal(*logits)
    sum(logits).square().sum().backward()
    assert_close_gradients(take_gradients(model._orig_mod), take_gradients(alone))


def with_fsdp_of_ones_own(mesh):
    """A float32 trainer that computes in bfloat16 matches a bfloat16 sampler."""
    model, sampler = attnpin.parallelize(pinned(), mesh["tp"]), pinned()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh["dp"], mp_policy=policy)
    for parameter in sampler.parameters():
        parameter.data = parameter.data.bfloat16()
    drawn = sample(sampler, replica(mesh))
    values = scored(model, drawn)
    assert torch.equal(values, drawn.logprobs)
    values.sum().backward()
    assert all(whole(p.grad).dtype == torch.float32 for p in model.parameters())


def serves_an_engine(mesh, family):
    alone, model = (pinned(family, **settings(mesh, family)) for _ in range(2))
    parts = shard_for_inference(model, mesh.get_group())
    assert held(model) < 1.2 * held(alone) / mesh.size()
    with torch.no_grad():
        for name, weight in alone.named_parameters():
            model.get_parameter(name).copy_(parts[name].of(weight.mul_(1.5)))
    assert all(map(torch.equal, sample(model), sample(alone)))


def copies_and_shares(mesh):
    """A deep copy has weights of its own. Adapters drawn apart are the first rank's."""
    model = with_lora(pinned())
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.default.weight"
    model.get_parameter(name).data.add_(distributed.get_rank())
    reference = copy.deepcopy(attnpin.parallelize(model, mesh))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert all(map(torch.equal, sample(reference), sample(with_lora(pinned()))))


def disagreement_is_an_error(mesh):
    """On every rank, after which they can go on."""
    odd = distributed.get_rank() == mesh.size() - 1
    model, ids = attnpin.parallelize(pinned(), mesh), sequences(12)[0][None]
    in_odd_replica = replica(mesh) == size(mesh, "dp") - 1

    def fails(words):
        return pytest.raises(ValueError, match=words if in_odd_replica else "replica 1 disagree")

    with fails(r"input_ids: int64\[1, 12\].*int64\[1, 11\] .* on rank \d"):
        attnpin.score(model, ids[:, odd:])
    with fails("input_ids"):
        attnpin.score(model, ids + odd)
    with fails("input_ids"):  # which alone would be refused on one rank
        attnpin.score(model, ids + 1000 * odd)
    with fails("temperature"):
        attnpin.score(model, ids, temperature=1.0 + odd)
    with fails("max_new_tokens"):
        attnpin.rollout(model, ids, max_new_tokens=2 + odd)
    with fails("seeds"):
        attnpin.rollout(model, ids, max_new_tokens=2, seeds=[int(odd)])
    with torch.random.fork_rng():
        torch.manual_seed(distributed.get_rank() // (mesh.size() // size(mesh, "dp")))
        expected = attnpin.rollout(pinned(), ids, max_new_tokens=3)
        first = distributed.get_rank() % (mesh.size() // size(mesh, "dp")) == 0
        torch.manual_seed(replica(mesh) if first else 99)
        assert all(map(torch.equal, attnpin.rollout(model, ids, max_new_tokens=3), expected))
    with fails("gradients: True on rank.*False on rank"), torch.set_grad_enabled(not odd):
        model(ids)
    with pytest.raises(ValueError, match=r"intermediate_size: 104 on rank 0.*105 on rank"):
        attnpin.parallelize(pinned(intermediate_size=104 + odd), mesh)
    with pytest.raises(ValueError, match="DoRA"):
        attnpin.parallelize(with_lora(pinned(), use_dora=odd), mesh)


def refuses(mesh):
    """For "tp" of 3."""

    def fails(model, words, mesh=mesh, error=ValueError):
        before = list(model.parameters())
        with pytest.raises(error, match=words):
            attnpin.parallelize(model, mesh)
        assert all(old is new for old, new in zip(before, model.parameters(), strict=True))

    def fitting(family="llama"):
        return tiny(family, **HEADS)

    def renamed(name):
        return type(mesh).from_group(mesh.get_group(), "cpu", mesh_dim_names=name and (name,))

    fails(tiny(), r"layers.0.self_attn .* has 4 query heads and 2 key heads.*one of \[1, 2, 4\]")
    fails(fitting(), r"named \('pp',\)", renamed("pp"))
    fails(fitting(), "named None", renamed(None))
    fails(fitting(), "must be a DeviceMesh", mesh.get_group(), TypeError)
    fails(fitting(), "no stack of experts", renamed("ep"))
    fails(tiny(num_attention_heads=2), "only 2 to share", renamed("cp"))
    fails(torch.nn.Linear(3, 3), "must be a transformers model", error=TypeError)
    fails(with_lora(fitting(), use_dora=True), "q_proj.*DoRA")
    on_experts = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    fails(with_lora(fitting("qwen3_moe"), **on_experts), "adapts a stack of experts")
    fails(fully_shard(fitting(), mesh=mesh), "FSDP2 already")
    model = attnpin.parallelize(attnpin.pin(fitting(), INVARIANT), mesh)
    fails(model, "parallelized already")
    for bad in (-1, 101):
        with pytest.raises(IndexError):
            model(torch.tensor([[5, bad]]))
    with pytest.raises(ValueError, match=r"lora_A.* after attnpin.parallelize"):
        with_lora(model)(torch.tensor([[5, 6]]))
    model = attnpin.parallelize(with_lora(fitting(), target_modules=["lm_head"]), mesh)
    with pytest.raises(ValueError, match=r"lm_head .* has been taken out"):
        model.merge_and_unload()(torch.tensor([[5, 6]]))


def refuses_transformers_own(mesh):
    if distributed.get_rank() == 0:
        tiny(vocab_size=104, num_key_value_heads=4).save_pretrained(scratch() / "stock")
    distributed.barrier()
    config = transformers.distributed.DistributedConfig(tp_size=mesh.size())
    model = transformers.AutoModelForCausalLM.from_pretrained(
        scratch() / "stock", distributed_config=config
    )
    with pytest.raises(ValueError, match="without distributed_config"):
        attnpin.parallelize(model, mesh)


def keeps_a_cache_if_asked(mesh):
    """For "cp"."""
    alone, model, ids = pinned(), attnpin.parallelize(pinned(), mesh), sequences(12)[0][None]
    cache = transformers.DynamicCache()
    model(ids[:, :9], cache=cache)
    found = model(ids[:, 9:], cache=cache).logits
    assert torch.equal(found, alone(ids).logits[:, 9:])
    with mock.patch("attnpin.hf.parallel.context.warn_once") as warn:
        with torch.no_grad():
            assert len(model(ids)) == 2
        assert not warn.called
        assert list(model(ids)) == ["logits"]
        assert "returns no cache" in warn.call_args.args[0]


def moves_at_most_half_again(mesh):
    """The benchmark itself, small. A layer's four gathers carry 3H + I values, against 4H."""
    from attnpin.bench.parallel import compare

    forward = compare(width=48, layers=4, tokens=32, rounds=2, cases=["forward"])["forward"]
    ours, stock = forward["attnpin"], forward["stock"]
    per_value = 2 * 32 * 4 * (mesh.size() - 1) / mesh.size()
    assert stock.bytes_sent == pytest.approx(per_value * (4 * 4 + 2) * 48, rel=0.01)
    assert ours.bytes_sent == pytest.approx(per_value * (4 * 6 + 2) * 48, rel=0.01)
    assert ours.bytes_sent <= 1.6 * stock.bytes_sent
    assert ours.weight_bytes == stock.weight_bytes
