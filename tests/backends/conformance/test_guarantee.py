"""Each line of the guarantee but ranks, on every backend that accepts `invariant=True` here."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from support.cases import seeded
from support.conformance import Subject, subjects
from support.guarantee import FEATURES, LINES, Sample, Trial, check_line, same_bits, samples

import attnpin
from attnpin.backends.registry import BACKENDS


@pytest.fixture(params=subjects(invariant=True), ids=str)
def subject(request):
    """Self-tested here, since that can compile kernels, and every worker collects every test."""
    found = request.param
    policy = attnpin.Policy(found.backend.name, invariant=True)
    if attnpin.explain(*found.normal(1, 4, 2), policy=policy).backend is None:
        assert found.backend.invariance != "by construction"
        pytest.skip("it does not pass the self-test")
    return found


def fixed_sample(subject):
    own = subject.backend.invariance == "by construction"
    features = frozenset(FEATURES) - {"alibi"} if own else frozenset()
    return Sample(dtype=subject.dtypes[0], features=features)


def test_our_own_cpu_kernels_are_among_the_subjects():
    assert "native-cpu" in map(str, subjects(invariant=True))


@pytest.mark.slow
@pytest.mark.parametrize("line", LINES, ids=lambda line: line.__name__)
def test_bits_do_not_depend_on(subject, line):
    on_cpu = subject.device == "cpu"
    wanted = samples(dtypes=subject.dtypes) if on_cpu else samples(600, subject.dtypes, (16,))

    @seeded(16 if on_cpu else 3)
    @given(wanted)
    def check(sample):
        check_line(line, subject, sample)

    check()


@pytest.mark.slow
def test_bits_do_not_depend_on_compilation(subject):
    trial = Trial(subject, fixed_sample(subject))
    torch.compiler.reset()
    compiled = torch.compile(lambda *qkv, **keywords: subject(*qkv, **keywords), fullgraph=True)
    trial.expect(trial.run(*(x[None] for x in trial.qkv), attend=compiled))


@pytest.mark.slow
def test_bits_do_not_depend_on_the_process(subject, tmp_path):
    trial = Trial(subject, fixed_sample(subject))
    qkv, keywords = [x[None] for x in trial.qkv], trial.keywords | {"return_lse": False}
    torch.save((qkv, keywords), tmp_path / "in.pt")
    program = (
        "import sys, torch, attnpin\n"
        "qkv, keywords = torch.load('in.pt')\n"
        "policy = attnpin.Policy(sys.argv[1], invariant=True)\n"
        "torch.save(attnpin.attention(*qkv, policy=policy, **keywords), 'out.pt')"
    )
    subprocess.run([sys.executable, "-c", program, subject.backend.name], cwd=tmp_path, check=True)
    assert same_bits(torch.load(tmp_path / "out.pt"), subject(*qkv, **keywords))


def test_the_checks_fail_on_a_backend_that_is_not_invariant():
    trial = Trial(Subject(BACKENDS["reference"]), Sample(tokens=150, head_dim=64))
    decoding = next(line for line in LINES if line.__name__ == "decoding_and_chunked_prefill")
    with pytest.raises(AssertionError, match="bits of out differ"):
        decoding(trial)
