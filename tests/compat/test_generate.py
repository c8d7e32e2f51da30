"""What sampling assumes of transformers' private names. test_rollout.py runs its loop."""

import torch
from support.models import tiny

from attnpin.compat import transformers as internals


def test_generate_settles_the_padding_before_it_decodes():
    def padding(**keywords):
        def decode(model, input_ids, generation_config, **_):
            return internals.padding_token(generation_config)

        ids = torch.tensor([[3]])
        return model.generate(ids, custom_generate=decode, max_new_tokens=1, **keywords)

    model = tiny(pad_token_id=None)
    assert [padding(), padding(pad_token_id=7), padding(eos_token_id=9)] == [0, 7, 9]


def test_most_models_leave_repeating_to_generate():
    assert not internals.repeats_inputs_its_own_way(tiny())
