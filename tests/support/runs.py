"""What users do to a model in the course of a run, beside a stock twin that is done the same to."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from support.interrupts import interrupt_at
from support.models import INVARIANT, padded, sequences, tiny, with_lora
from support.parallel import assert_close_gradients, replica, size, take_gradients, whole
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.nn import functional
from transformers.modeling_outputs import CausalLMOutputWithPast

import attnpin
from attnpin.compat.torch import mode_stacks
from attnpin.distributed.wrappers import unwrap
from attnpin.engine.detection import scratch_pages
from attnpin.engine.sending import send_update
from attnpin.engine.served import Served

# For each replica.
PROMPTS = [padded(sequences(7, 3, 5), "left"), padded(sequences(2, 6), "left")]
IDS = sequences(9)[0][None]


def base():
    return tiny("qwen3", num_hidden_layers=1)


def with_adapters(model):
    """Two, and every weight trains."""
    model = with_lora(model, target_modules=["q_proj", "down_proj"])
    with torch.random.fork_rng():
        torch.manual_seed(5)
        model.add_adapter("other", model.peft_config["default"])
    return model.requires_grad_().train()


class SmallestHost:
    """The engine layer, with no more round it than any host must add."""

    shares_process = True
    paused = nullcontext

    def __init__(self):
        pin = partial(attnpin.pin, policy=INVARIANT)
        self.served = Served(base(), torch.float32, torch.device("cpu"), None, pin)

    def ask(self, method, given):
        getattr(self.served, method)(given, *[self.served.logits] * (method == "prove"))

    def reset_prefix_cache(self):
        pass

    def update(self, model):
        is_first = not distributed.is_initialized() or distributed.get_rank() == 0
        send_update(model, False, (lambda: self) if is_first else None)

    @torch.no_grad()
    def serves(self, model):
        if distributed.is_initialized() and distributed.get_rank():
            return True
        pages = scratch_pages(self.served.device, self.served.dtype)
        hidden = pages.feed(self.served.runner.hidden, [pages.start()], [IDS[0].numpy()])
        same = torch.equal(self.served.logits(hidden), model(IDS).logits[0])
        return same and self.served.weights.objection() is None


class Run:
    """Each public method but `take` is an action. One that is refused must be so by name."""

    def __init__(self, engine, mesh=None):
        self.stock, self.model = (
            with_adapters(base()),
            with_adapters(attnpin.pin(base(), INVARIANT)),
        )
        self.replicas, self.mine, self.mesh = 1, 0, mesh
        if mesh is not None:
            attnpin.parallelize(self.model, mesh)
            self.replicas, self.mine = size(mesh, "dp"), replica(mesh)
        self.engine, self.optimizer, self.kept = engine, None, None
        self.first_weights = copy.deepcopy(self.stock.state_dict())
        self.merged = self.replaced = False
        self.update_engine()

    def take(self, action, arguments):
        getattr(self, action)(**arguments)
        self._check()

    def _check(self):
        """Sampler and trainer agree, the gradients are the stock model's, and nothing is open."""
        drawn = [self._draw(self.model, self.mine)]
        scored = self._score(self.model, drawn[0])
        assert torch.equal(scored, drawn[0].logprobs)
        scored.sum().backward()
        if self.replicas > 1:
            drawn = [self._draw(self._alone(), index) for index in range(self.replicas)]
        expected = [self._stock_score(each) for each in drawn]
        torch.testing.assert_close(scored, expected[self.mine], rtol=0, atol=1e-4)
        (sum(x.sum() for x in expected) / self.replicas).backward()
        assert_close_gradients(take_gradients(self.model), take_gradients(self.stock), 1e-4)
        assert self.engine.serves(self.sent)
        assert not any(mode_stacks())
        assert all(module.training for module in self.model.modules())

    def sample(self, samples, max_rows, top_k):
        settings = {"num_return_sequences": samples, "max_rows": max_rows, "top_k": top_k}
        if self.replaced and max_rows == 1:
            with pytest.raises(ValueError, match=r"max_rows is 1, .* runs code of its own"):
                self._draw(self.model, self.mine, **settings)
            return
        drawn = self._draw(self.model, self.mine, return_sampling_mask=True, **settings)
        with torch.no_grad():
            scored = self._score(self.model, drawn, sampling_mask=drawn.sampling_mask)
        assert torch.equal(scored, drawn.logprobs)

    def score(self):
        """For a backward pass that never comes."""
        assert attnpin.score(self.model, **PROMPTS[self.mine]).requires_grad

    def evaluate(self, plainly):
        with torch.no_grad():
            self.model(input_ids=IDS) if plainly else attnpin.score(self.model, IDS)

    def step(self, evaluates_first, evaluates_between):
        if evaluates_first:
            self.evaluate(plainly=False)
        self.optimizer = self.optimizer or torch.optim.SGD(self.model.parameters(), 0.01)
        attnpin.score(self.model, IDS).sum().neg().backward()
        if evaluates_between:
            self.evaluate(plainly=False)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._stock_logprobs(IDS).sum().neg().backward()
        torch.optim.SGD(self.stock.parameters(), 0.01).step()
        self.stock.zero_grad()
        stepped = {name: whole(x) for name, x in self.model.state_dict().items()}
        torch.testing.assert_close(stepped, dict(self.stock.state_dict()), rtol=0, atol=1e-5)
        self.stock.load_state_dict(stepped)

    def switch_adapter(self, name):
        self._unmerge()
        for model in (self.model, self.stock):
            model.set_adapter(name)
            model.requires_grad_()

    def merge_or_unmerge(self):
        if self.merged:
            self._unmerge()
            return
        for model in (self.model, self.stock):
            model.merge_adapter()
        self.merged = True
        self._copy_to_stock()

    def rescale_adapter(self, scale):
        self._unmerge()
        for module in (*self.model.modules(), *self.stock.modules()):
            if hasattr(module, "lora_A"):
                module.set_scale(self.model.active_adapter, scale)

    def load_weights(self, factor):
        self._unmerge()
        weights = {name: x * factor for name, x in self.first_weights.items()}
        self.stock.load_state_dict(weights)
        if self.mesh is None:
            self.model.load_state_dict(weights)
        else:
            options = StateDictOptions(full_state_dict=True)
            set_model_state_dict(self.model, weights, options=options)

    def keep_a_cache(self):
        cache = transformers.DynamicCache()
        drawn = attnpin.rollout(self.model, IDS, max_new_tokens=3, cache=cache)
        self.kept = cache, torch.cat([drawn.input_ids, IDS[:, :2]], 1), self._stock_state()

    def use_the_kept_cache(self):
        if self.kept is None:
            return
        (cache, ids, before), self.kept = self.kept, None
        go_on = partial(attnpin.rollout, self.model, ids, max_new_tokens=3, cache=cache)
        if before == self._stock_state():
            drawn = go_on()
            with torch.no_grad():
                assert torch.equal(self._score(self.model, drawn), drawn.logprobs)
        else:
            with pytest.raises(ValueError, match="The cache was filled before a change to"):
                go_on()

    def replace_forward(self):
        """As verl does."""
        root = unwrap(self.model)

        def forward(logits_to_keep=0, labels=None, **inputs):
            output = root.model(**inputs)
            hidden = functional.relu(output[0]) - functional.relu(-output[0])
            return CausalLMOutputWithPast(None, root.lm_head(hidden), output.cache)

        root.forward, self.replaced = forward, True

    def interrupt(self, moment, in_rollout):
        """On a mesh, the last rank's own code fails instead: Ctrl-C would end every rank."""
        if self.mesh is None:
            draw = partial(self._draw, self.model, 0)
            interrupt_at(moment, draw if in_rollout else self.score)
            return

        def fail(ids, scores):
            if distributed.get_rank() == 1 and ids.shape[1] == 9 + moment % 3:
                raise ValueError("out of patience")
            return scores

        with pytest.raises(ValueError, match="out of patience"):
            attnpin.rollout(self.model, IDS, max_new_tokens=4, logits_processor=[fail])

    def update_engine(self):
        if self.merged:
            with pytest.raises(ValueError, match="adapters are merged or disabled"):
                self.engine.update(self.model)
        else:
            self.engine.update(self.model)
            self.sent = self._alone()

    def _alone(self):
        return attnpin.pin(copy.deepcopy(self.stock), INVARIANT)

    def _unmerge(self):
        if self.merged:
            for model in (self.model, self.stock):
                model.unmerge_adapter()
            self.merged = False
            self._copy_to_stock()

    def _copy_to_stock(self):
        """A merge rounds differently on a mesh."""
        found = {name: whole(x) for name, x in self.model.state_dict().items()}
        torch.testing.assert_close(found, dict(self.stock.state_dict()))
        self.stock.load_state_dict(found)

    def _stock_state(self):
        scales = [
            x.scaling[self.stock.active_adapter]
            for x in self.stock.modules()
            if hasattr(x, "lora_A")
        ]
        weights = b"".join(x.numpy().tobytes() for x in self.stock.state_dict().values())
        return self.stock.active_adapter, self.merged, scales, weights

    def _draw(self, model, index, **settings):
        seeds = range(len(PROMPTS[index]["input_ids"]))
        return attnpin.rollout(
            model, **PROMPTS[index], max_new_tokens=5 - index, seeds=seeds, **settings
        )

    def _score(self, model, drawn, **keywords):
        return attnpin.score(model, *drawn[:2], **keywords) * drawn.completion_mask

    def _stock_logprobs(self, ids, mask=None):
        positions = None if mask is None else (mask.cumsum(1) - 1).clamp(min=0)
        logits = self.stock(input_ids=ids, attention_mask=mask, position_ids=positions).logits
        return logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]

    def _stock_score(self, drawn):
        return functional.pad(self._stock_logprobs(*drawn[:2]), (1, 0)) * drawn.completion_mask
