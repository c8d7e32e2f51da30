"""Random sequences of what users do. What each action checks is in support.runs."""

from functools import partial

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from support import engines
from support.isolation import isolated
from support.meshes import Launch, on
from support.runs import Run, SmallestHost, base
from torch import distributed

from attnpin.integrations.vllm import update_weights

pytestmark = pytest.mark.slow

FLAG = st.booleans()
ACTIONS = {
    "sample": {
        "samples": st.integers(1, 3),
        "max_rows": st.sampled_from([None, 1]),
        "top_k": st.sampled_from([5, 101]),
    },
    "score": {},
    "evaluate": {"plainly": FLAG},
    "step": {"evaluates_first": FLAG, "evaluates_between": FLAG},
    "switch_adapter": {"name": st.sampled_from(["default", "other"])},
    "merge_or_unmerge": {},
    "rescale_adapter": {"scale": st.sampled_from([0.5, 1.0])},
    "load_weights": {"factor": st.sampled_from([1.0, -1.0, 0.75])},
    "keep_a_cache": {},
    "use_the_kept_cache": {},
    "replace_forward": {},
    "interrupt": {"moment": st.integers(1, 12000), "in_rollout": FLAG},
    "update_engine": {},
}


def explore(start, examples):
    """`start` makes a `Run`, or whatever else can `take` actions."""

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.run = start()

    def as_rule(action):
        def act(self, **arguments):
            self.run.take(action, arguments)

        act.__name__ = action
        return rule(**ACTIONS[action])(act)

    machine = type("Runs", (Machine,), {action: as_rule(action) for action in ACTIONS})
    chosen = settings(
        max_examples=examples,
        stateful_step_count=20,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking takes minutes
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(examples)(machine), settings=chosen)


def lengths(quick, long):
    return pytest.mark.parametrize(
        "examples", [quick, pytest.param(long, marks=pytest.mark.exhaustive)]
    )


@lengths(6, 200)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_in_one_process(examples):
    explore(lambda: Run(SmallestHost()), examples)


class InVllm:
    def __init__(self, llm):
        self.update, self.serves = partial(update_weights, llm), partial(engines.is_exact, llm)


@lengths(2, 40)
@isolated
def test_with_vllm(tmp_path, examples):
    base().save_pretrained(tmp_path)
    with engines.engine(tmp_path) as llm:
        explore(lambda: Run(InVllm(llm)), examples)


class Plan(list):
    def take(self, *step):
        self.append(step)


def on_a_mesh(mesh, examples):
    """Planned beforehand: Hypothesis would repeat a failure, with the ranks out of step."""
    plans = []
    explore(lambda: plans.append(Plan()) or plans[-1], examples)
    shared = [list(map(list, plans))]
    distributed.broadcast_object_list(shared, 0)
    for plan in shared[0]:
        run = Run(SmallestHost(), mesh)
        for done, step in enumerate(plan, 1):
            try:
                run.take(*step)
            except Exception as error:
                error.add_note(f"after {plan[:done]}")
                raise


QUICK = [on("dp2", on_a_mesh, examples=2)]
LONG = [on(mesh, on_a_mesh, examples=40) for mesh in ("dp2", "tp2", "cp2")]


@pytest.mark.parametrize("name", ["QUICK", pytest.param("LONG", marks=pytest.mark.exhaustive)])
def test_on_two_ranks(tmp_path, name):
    launch = Launch(2, __file__, name, tmp_path)
    for scenario in globals()[name]:
        launch.check(scenario)
