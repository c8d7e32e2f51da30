"""What trainers that drive the engine themselves rely on: dummy weights, sleep, their own loads."""

from itertools import pairwise

import pytest
import torch
from support.engines import engine, generate, is_exact, params, prompts, train, trainers
from support.isolation import RUNNERS, isolated
from support.models import with_lora

from attnpin.engine.sending import Update
from attnpin.integrations.vllm import update_weights
from attnpin.integrations.vllm.clients import client_for

pytestmark = pytest.mark.slow


@isolated
def test_a_step_of_verls(tmp_path):
    """Its first sleep comes before any weights, and each update before the cache wakes."""
    model, options = trainers(tmp_path, "qwen3_moe"), {"attnpin": {"require_proof": True}}
    changes = {"load_format": "dummy", "enable_sleep_mode": True, "additional_config": options}
    with engine(tmp_path, **changes) as llm:
        client = client_for(llm)
        with pytest.raises(ValueError, match="dummy weights"):
            is_exact(llm, model)
        for _ in range(2):
            llm.sleep(2)
            with pytest.raises(ValueError, match="weights are asleep"):
                update_weights(llm, model)
            llm.wake_up(["weights"])
            (head,) = llm.apply_model(lambda wrapper: wrapper.body.model.lm_head.weight)
            assert (head == 0).any()
            update = Update(train(model), adapters_only=False)
            update.announce(client)
            llm.apply_model(lambda wrapper, update=update: wrapper.load_weights(update.tensors))
            update.prove(client)
            llm.wake_up(["kv_cache"])
            assert is_exact(llm, model)

        llm.apply_model(lambda wrapper: wrapper.load_weights(model.state_dict().items()))
        with pytest.raises(ValueError, match="no proof that they give the trainer's logits"):
            is_exact(llm, model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@isolated
def test_a_light_sleep_keeps_the_base_weights(tmp_path, family):
    model = with_lora(trainers(tmp_path, family), target_modules=["down_proj"])
    with engine(tmp_path, enable_sleep_mode=True) as llm:
        for _ in range(2):
            llm.sleep(1)
            llm.wake_up(["weights"])
            update_weights(llm, train(model), adapters_only=True)
            llm.wake_up(["kv_cache"])
            assert is_exact(llm, model)


@isolated
def test_an_update_read_by_vllms_default_loader(tmp_path):
    """As prime-rl reads its own."""

    def reload(worker, folder):
        from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
        from vllm.model_executor.model_loader.utils import process_weights_after_loading

        loader, wrapper = get_model_loader(worker.load_config), worker.model_runner.model
        assert isinstance(loader, DefaultModelLoader)
        wrapper.load_weights(loader._get_weights_iterator(loader.Source(folder, revision=None)))
        process_weights_after_loading(wrapper, worker.model_config, worker.device)

    model = trainers(tmp_path, "qwen3_moe")
    train(model).save_pretrained(tmp_path / "later")
    with engine(tmp_path, load_format="dummy") as llm:
        with pytest.raises(ValueError, match="dummy weights"):
            is_exact(llm, model)
        llm.collective_rpc(reload, args=(str(tmp_path / "later"),))
        assert is_exact(llm, model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("runner", RUNNERS)
@isolated
def test_greedy_draws_follow_penalties_and_bad_words(tmp_path, runner):
    """On vLLM 0.24 and a CPU, these are applied by our own code."""
    model, (prompt,) = trainers(tmp_path), prompts(6)

    def expected(edit):
        ids = list(prompt["prompt_token_ids"])
        for _ in range(8):
            logits = model(torch.tensor([ids])).logits[0, -1].detach()
            counts = torch.bincount(torch.tensor(ids[6:], dtype=torch.long), minlength=len(logits))
            ids.append(int(edit(logits, ids, counts).argmax()))
        return ids[6:]

    def repetition(logits, ids, counts):
        logits[ids] = torch.where(logits[ids] > 0, logits[ids] / 0.3, logits[ids] * 0.3)
        return logits

    plain = expected(lambda logits, *_: logits)
    first, second = next(pair for pair in pairwise(plain) if min(pair) > 4)

    def barred(logits, ids, counts):
        return (
            logits.index_fill(0, torch.tensor(second), -torch.inf)
            if ids[6:][-1:] == [first]
            else logits
        )

    edits = [
        ({"repetition_penalty": 0.3}, repetition),
        ({"frequency_penalty": -0.7}, lambda logits, ids, counts: logits + 0.7 * counts),
        ({"presence_penalty": -1.5}, lambda logits, ids, counts: logits + 1.5 * (counts > 0)),
        ({"bad_words": [f"w{first} w{second}"]}, barred),
    ]
    settings = [params(temperature=0, max_tokens=8, logprobs=None, **x) for x, _ in edits]
    with engine(tmp_path, skip_tokenizer_init=False) as llm:
        outputs = generate(llm, [prompt] * len(edits), settings)
        (listed,) = generate(llm, [prompt], params(logprobs=None, logprob_token_ids=[9, 11]))
        (peaked,) = generate(llm, [prompt], params(logprobs=None, min_p=0.9999, max_tokens=8))
    for output, (_, edit) in zip(outputs, edits, strict=True):
        assert output.outputs[0].token_ids == expected(edit) != plain
    assert peaked.outputs[0].token_ids == plain
    (drawn,) = listed.outputs
    assert set(drawn.logprobs[0]) == {drawn.token_ids[0], 9, 11}
