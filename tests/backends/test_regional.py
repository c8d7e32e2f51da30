"""Flex marks its own call for regional Inductor, and leaves every other graph alone."""

from itertools import permutations

import pytest
import torch
from support.models import padded, sequences, tiny
from torch._dynamo.backends.common import aot_autograd
from torch.fx.passes import regional_inductor
from torch.nn.attention.flex_attention import flex_attention

import attnpin
from attnpin.backends.registry import BACKENDS
from attnpin.dispatch.machines import installation

PROBLEM = installation(BACKENDS["flex"]).problem
pytestmark = pytest.mark.skipif(bool(PROBLEM), reason=f"flex: {PROBLEM}")

TUNED = {"max_autotune": True, "coordinate_descent_tuning": True}
FIXED = {"max_autotune": False, "coordinate_descent_tuning": False}
DETERMINISTIC = attnpin.Policy("flex", deterministic=True)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()
    with torch.no_grad():
        yield


class Recorder:
    """A compiler that keeps each graph, and returns zeros instead of running it."""

    def __init__(self):
        self.graphs = []

    def __call__(self, module, inputs):
        self.graphs.append(module.graph)
        results = [node.meta["example_value"] for node in module.graph.output_node().args[0]]
        return lambda *_: [torch.zeros(x.shape, dtype=x.dtype) for x in results]

    def marks(self):
        """The mark on each flex call of the latest graph."""
        flex = torch.ops.higher_order.flex_attention
        return [mark(node) for node in self.graphs[-1].nodes if node.target is flex]


def mark(node):
    return node.meta.get("custom", {}).get("compile_with_inductor", {}).get("inductor_configs")


def traced(function, *arguments, **keywords):
    recorder = Recorder()
    torch.compile(function, backend=recorder, fullgraph=True)(*arguments, **keywords)
    return recorder


def batch():
    return {**padded(sequences(7, 4)), "use_cache": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    ["llama", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("qwen3", "deepseek_v3"))],
)
def test_each_family_is_marked_with_no_annotation_of_its_own(family):
    policy, expected = (DETERMINISTIC, FIXED) if family == "qwen3" else ("flex", TUNED)
    recorder = traced(attnpin.pin(tiny(family), policy), **batch())
    assert recorder.marks() == [expected, expected]
    marked = {str(node.target) for node in recorder.graphs[0].nodes if mark(node)}
    assert not any("linear" in target or "silu" in target for target in marked)


@pytest.mark.exhaustive
def test_models_trace_the_same_graphs_in_either_order():
    policies, texts = {"tuned": "flex", "fixed": DETERMINISTIC}, {}
    for names in permutations(policies):
        models = {name: attnpin.pin(tiny(num_hidden_layers=1), policies[name]) for name in names}
        for name, model in models.items():
            torch._dynamo.reset()
            recorder = traced(model, **batch())
            assert recorder.marks() == [TUNED if name == "tuned" else FIXED]
            assert texts.setdefault(name, str(recorder.graphs[0])) == str(recorder.graphs[0])


@pytest.mark.slow
def test_somebody_elses_flex_call_is_never_marked():
    def theirs_ours_theirs(q):
        q = flex_attention(q, q, q)
        q = attnpin.attention(q, q, q, policy="flex")
        return flex_attention(q, q, q)

    assert traced(theirs_ours_theirs, torch.randn(1, 4, 4, 16)).marks() == [None, TUNED, None]


@pytest.mark.slow
def test_the_determinism_flag_takes_effect_after_the_first_call():
    recorder, q = Recorder(), torch.randn(1, 4, 2, 16)
    attend = torch.compile(lambda q: attnpin.attention(q, q, q, policy="flex"), backend=recorder)
    attend(q)
    assert recorder.marks() == [TUNED]
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        attend(q)
    finally:
        torch.use_deterministic_algorithms(False)
    assert recorder.marks() == [FIXED]
    attend(q)
    assert len(recorder.graphs) == 2


def test_eager_calls_keep_both_variants_side_by_side(monkeypatch):
    options, q = [], torch.zeros(1, 4, 3, 48)

    def compile_nothing(function, **keywords):
        options.append(keywords["options"])
        return lambda tensors, settings: (tensors["q"], None)

    monkeypatch.setattr(torch, "compile", compile_nothing)
    for policy in ("flex", DETERMINISTIC, "flex", DETERMINISTIC):
        attnpin.attention(q, q, q, scale=0.123, policy=policy)  # a scale that no other test has
    assert options == [TUNED, FIXED]


@pytest.mark.slow
def test_torchtitans_variable_turns_autotuning_off(monkeypatch):
    monkeypatch.setenv("DISABLE_TORCHTITAN_FLEX_MAX_AUTOTUNE", "1")
    assert traced(attnpin.Attention("flex"), *torch.randn(3, 1, 4, 2, 16)).marks() == [FIXED]


@pytest.mark.exhaustive
def test_regional_inductor_compiles_a_pinned_model(caplog):
    model = tiny(num_hidden_layers=1)
    expected, real = model(**batch()).logits, batch()["attention_mask"].bool()
    compiler = aot_autograd(
        fw_compiler=regional_inductor.regional_inductor,
        bw_compiler=regional_inductor.regional_inductor,
    )
    compiled = torch.compile(attnpin.pin(model, DETERMINISTIC), backend=compiler, fullgraph=True)
    regional_inductor.logger.addHandler(caplog.handler)
    try:
        with caplog.at_level("INFO", regional_inductor.logger.name):
            found = compiled(**batch()).logits
    finally:
        regional_inductor.logger.removeHandler(caplog.handler)
    assert f"with inductor options: {FIXED}" in caplog.text
    torch.testing.assert_close(found[real], expected[real], rtol=0, atol=1e-4)
