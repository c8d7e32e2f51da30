import pytest
import torch
import transformers
from support.engines import engine, generate, params, prompts, train
from support.isolation import isolated
from support.titan_models import our_model, stock_model, tiny_spec

import attnpin
from attnpin.integrations.torchtitan import transformers_config
from attnpin.integrations.vllm import update_weights


def is_on_policy(llm, model):
    sampled, scored = [], []
    for output in generate(llm, prompts(11, 6), params(temperature=0.8)):
        drawn, start = output.outputs[0], len(output.prompt_token_ids)
        sampled += [x[token].logprob for token, x in zip(drawn.token_ids, drawn.logprobs)]  # noqa: B905
        ids = torch.tensor([[*output.prompt_token_ids, *drawn.token_ids]])
        scored.append(
            attnpin.logprobs(model(ids[:, :-1]), ids[:, 1:], temperature=0.8)[0, start - 1 :]
        )
    return torch.equal(torch.tensor(sampled), torch.cat(scored))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama3", torch.bfloat16), ("qwen3", torch.float32), ("qwen3_moe", torch.bfloat16)],
    ids=str,
)
@isolated
def test_vllm_samples_with_the_trainers_logprobs(tmp_path, family, dtype):
    spec = tiny_spec(family)
    config = transformers_config(spec)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(tmp_path)
    model = our_model(spec, stock_model(spec).state_dict(), dtype)
    with engine(tmp_path, dtype=dtype, max_model_len=32) as llm:
        for _ in range(2):
            assert not is_on_policy(llm, train(model))
            update_weights(llm, model)
            assert is_on_policy(llm, model)
