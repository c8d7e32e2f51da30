import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.bits import assert_all_same, normal, with_gradients

import attnpin
from attnpin.ops.products import linear

Q, K, V = (normal(1, 150, 2, 32, seed=seed) for seed in range(3))
WEIGHT = normal(300, 32)


def attend_and_project(q, k, v):
    return linear(attnpin.attention(q, k, v, causal=True, policy="native"), WEIGHT)


def test_python_threads_each_get_their_own_result():
    def compute(factor):
        return with_gradients(attend_and_project, Q * factor, K, V)

    factors = list(range(24))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(compute, factors))
    for factor, found in zip(factors, together, strict=True):
        assert_all_same({"alone": compute(factor), "together": found})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_computes_instead_of_hanging():
    torch.set_num_threads(2)
    expected = attend_and_project(Q, K, V).numpy().tobytes()  # starts OpenMP's threads

    def child():
        raise SystemExit(attend_and_project(Q, K, V).numpy().tobytes() != expected)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_flushing_denormals_changes_no_bits_and_stays_as_it_was_set():
    torch.set_num_threads(2)
    tiny = V * 1e-39
    expected = attend_and_project(Q, K, tiny)
    assert expected.count_nonzero() > 0
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor can't flush denormals")
    try:
        found = attend_and_project(Q, K, tiny)
        still_flushing = float(torch.tensor(1e-30) * 1e-10) == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    assert_all_same({"default": [expected], "flushing": [found]})
