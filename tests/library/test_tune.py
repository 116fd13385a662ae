"""`loopcost.tune` keeps its promises. Which candidate is fastest is left to the benchmark."""

import re
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import needs_nnx

import loopcost
from loopcost.loops.options import parse_bytes
from loopcost.measure import program as programs
from loopcost.measure.statistics import Ratio
from loopcost.tuning import candidates, search
from loopcost.tuning.advice import Advice, Candidate
from loopcost.tuning.candidates import BINOMIAL, PLAIN, STEP, STOCK
from loopcost.tuning.setting import Setting
from loopcost.tuning.step import Call, Step
from loopcost.workloads import small

LONG_ENOUGH = 600


@pytest.fixture
def basics_only(monkeypatch):
    """A search that ends by itself, so that no test depends on the machine's speed."""
    monkeypatch.setattr(candidates, "ladders", lambda call: [])
    monkeypatch.setattr("loopcost.tuning.finals.MAX_ROUNDS", 5)


def make_step(scan):
    def loss(w, xs):
        return scan(lambda h, x: (jnp.tanh(w * h + x), None), jnp.zeros(256), xs)[0].sum()

    return jax.value_and_grad(loss)


ARGS = (np.full(256, 0.5, "float32"), np.ones((400, 1), "float32"))


def test_advice_within_a_limit(basics_only, monkeypatch, capsys):
    ran, call = [], programs.Program.call
    monkeypatch.setattr(programs.Program, "call", lambda p: ran.append(p.temp_bytes) or call(p))
    config = dict(jax.config.values)

    advice = loopcost.tune(make_step, *ARGS, memory="200 KiB", budget=LONG_ENOUGH)

    assert 0 < max(ran) <= 200 * 1024
    assert advice.table.set_index("setting").status["lax.scan"] == "over the limit"
    assert advice.diagnosis.startswith("Saved residuals limit it")
    assert jax.config.values == config
    assert "lax.scan: over the limit" in capsys.readouterr().err
    assert advice.best.code in repr(advice)
    assert "<table" in advice._repr_html_() and "<img" in advice._repr_html_()

    def pasted(f, init, xs):
        return eval(advice.best.code)

    expected = make_step(lax.scan)(*ARGS)[1]
    for scan in (advice.best.scan, pasted):
        np.testing.assert_allclose(make_step(scan)(*ARGS)[1], expected, rtol=1e-5)


def test_nothing_fits(basics_only):
    advice = loopcost.tune(make_step, *ARGS, memory=100, budget=LONG_ENOUGH, progress=False)
    assert advice.best is None
    assert f"({advice.table.temp_bytes.min():,.0f} bytes)" in advice.verdict
    assert "Nothing fits" in repr(advice) and "Nothing fits" in advice._repr_html_()


def test_where_checkpoints_raise_memory_the_advice_still_fits(basics_only, monkeypatch):
    monkeypatch.setattr(programs.Program, "sample", lambda program, calls: 1.0)
    loop = small.row_updates(300)
    limit = 1.5 * programs.build(loop.make_step(lax.scan), loop.args).temp_bytes
    advice = loopcost.tune(loop.make_step, *loop.args, memory=limit, budget=LONG_ENOUGH)
    assert advice.best.setting == PLAIN
    assert advice.table.temp_bytes.max() > limit


def test_a_wrong_candidate_is_never_advised_and_a_tie_goes_to_the_simplest(
    basics_only, monkeypatch
):
    def make_step(scan):
        error = scan == STEP
        return lambda x: scan(lambda h, _: (h / 2, None), x, length=20)[0] + error

    def sample(program, calls):
        """Every candidate is 1% faster than the first."""
        return 1.0 if program is first.setdefault("program", program) else 0.99

    first = {}
    monkeypatch.setattr(programs.Program, "sample", sample)
    advice = loopcost.tune(make_step, 1.0, budget=LONG_ENOUGH, progress=False)
    assert advice.table.set_index("setting").status["loopcost step"] == "wrong"
    assert advice.verdict.startswith("Keep plain lax.scan")


def test_several_scans_static_arguments_and_a_spent_budget():
    def make_step(scan):
        def step(x, n, activation):
            x, _ = scan(lambda h, _: (activation(h), None), x, None, length=n)
            return scan(lambda h, y: (h + y, h), 0.0, x, reverse=True)

        return step

    x = jnp.arange(5.0)
    advice = loopcost.tune(make_step, x, 9, jnp.sin, budget=1e-3, progress=False)
    assert (len(advice.table), advice.length) == (1, 9)
    assert advice.best.code == "jax.lax.scan(f, init, xs, length=length)"
    assert x.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("make_step", "options", "cause"),
    [
        (lambda scan: jnp.add, {}, "never calls the scan"),
        (lambda scan: lambda w, xs: w @ xs, {}, "fails to trace.*TypeError"),
        (make_step, {"memory": "lots"}, "memory must be"),
        (make_step, {"memory": -1}, "memory must be"),
        (make_step, {"memory": 0.8}, "less than a byte"),
        (make_step, {"card": "V9"}, "choose from T4"),
        (make_step, {"budget": 0}, "budget must be"),
    ],
)
def test_bad_input_names_the_cause(make_step, options, cause):
    with pytest.raises(ValueError, match=cause):
        loopcost.tune(make_step, ARGS[0], ARGS[1], **options)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GB", 2 * 10**9),
        ("1.5 GiB", 3 << 29),
        ("512m", 1 << 29),
        (" 64 kb ", 64_000),
        ("1e3", 1000),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize(
    ("setting", "temp_bytes", "speedup", "limit"),
    [
        (Setting("lax.scan", unroll=4), 1000, 2.0, "Overhead per step"),
        (STEP, 100, 2.0, "Saved residuals"),
        (STEP, 990, 2.0, "The body"),
        (Setting("lax.scan", unroll=4), 1000, 1.05, "The body"),
        (STEP, 1000, 1.05, "These timings do not show"),
    ],
)
def test_the_diagnosis_follows_the_measurements(setting, temp_bytes, speedup, limit):
    plain = Candidate(PLAIN, "", temp_bytes=1000, seconds=1.0)
    best = Candidate(setting, "", temp_bytes=temp_bytes, speedup=Ratio(*[speedup] * 3))
    assert Advice(best, [plain, best], None, 100, 1.0).diagnosis.startswith(limit)


def test_stock_jax_wins_a_tie(basics_only, monkeypatch):
    monkeypatch.setattr(programs.Program, "sample", lambda program, calls: 1.0)
    limit = programs.build(make_step(STOCK), ARGS).temp_bytes
    advice = loopcost.tune(make_step, *ARGS, memory=limit, budget=LONG_ENOUGH, progress=False)
    assert advice.best.code == "jax.lax.scan(jax.checkpoint(f), init, xs)"
    assert any(candidate.setting.memory for candidate in advice.candidates)


@needs_nnx
def test_a_model_updated_in_place_keeps_its_gradient():
    nnx = pytest.importorskip("flax.nnx")
    cell = nnx.Linear(256, 256, rngs=nnx.Rngs(0))

    def make_step(scan):
        def step(cell):
            def loss(cell):
                return scan(lambda h, _: (jnp.tanh(cell(h)), None), jnp.ones(256), length=999)[
                    0
                ].sum()

            value, gradients = nnx.value_and_grad(loss)(cell)
            cell.kernel[...] -= gradients["kernel"][...]
            return value

        return step

    advice = loopcost.tune(make_step, cell, budget=1e-3, progress=False)
    assert advice.best.temp_bytes > 999 * 256 * 4


def test_a_modules_floats_are_static_and_a_shared_infinity_is_no_wrong_answer(basics_only):
    def make_step(scan):
        def step(dropout, key):
            h, _ = scan(lambda h, _: (dropout(h, key=key), None), jnp.ones(8), length=3)
            return h, jnp.log(0 * h)

        return step

    args = eqx.nn.Dropout(0.1), jax.random.key(0)
    advice = loopcost.tune(make_step, *args, budget=LONG_ENOUGH, progress=False)
    assert set(advice.table.status) == {"ok"}


def test_a_spent_budget_says_so():
    advice = loopcost.tune(make_step, *ARGS, memory="200 KiB", budget=1e-3, progress=False)
    assert "budget ended" in advice.verdict and "Nothing fits" not in advice.verdict


def test_slots_are_sized_by_the_scan_that_holds_the_memory():
    calls = [Call(5000, 4, ""), Call(100, 400_000, "")]
    assert candidates.smaller(BINOMIAL, calls, 9 * 400_000).slots == 4


@pytest.mark.codegen
def test_advice_for_a_card_that_the_plain_gradient_does_not_fit():
    w, xs = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(1 << 26,), (400, 1)])

    def make_step(scan):
        return jax.grad(
            lambda w, xs: scan(lambda h, x: (jnp.tanh(w * h + x), None), w, xs)[0].sum()
        )

    assert not loopcost.explain(make_step(lax.scan), w, xs).fits
    advice = loopcost.tune(make_step, w, xs, card="H100", budget=LONG_ENOUGH, progress=False)
    assert loopcost.explain(make_step(advice.best.scan), w, xs).fits
    assert "predicted time" in repr(advice) and "Compiled for the H100" in advice.verdict


@pytest.mark.codegen
def test_advice_for_a_card_says_what_it_left_out_and_when_no_scan_can_help():
    def make_step(scan):
        return lambda xs: scan(lambda h, x: (jnp.fft.fft(h + x).real, None), xs[0], xs)[0]

    def verdict(steps, budget):
        xs = jax.ShapeDtypeStruct((steps, 1 << 20), "float32")
        return loopcost.tune(make_step, xs, card="T4", budget=budget, progress=False).verdict

    assert "not counted: fft" in verdict(8, budget=0.01)
    assert "outputs alone take 16.0 GiB of its 15 GiB" in verdict(4096, budget=LONG_ENOUGH)


@pytest.mark.codegen
def test_advice_for_a_card_ranks_no_loop_of_unknown_length():
    def make_step(loop):
        return jax.grad(lambda w: loop(lambda x: x < 9, lambda x: w * x, w))

    advice = loopcost.tune(make_step, 1.1, card="H100", budget=0.01, progress=False)
    assert advice.verdict.startswith("It could not tell which setting is fastest")
    assert advice.best.seconds is None


def advice_from_noise(slowdowns, seed, noise):
    """The race alone, among candidates whose true times are known."""
    rng, found = (
        np.random.default_rng(seed),
        search._Search(Step(make_step, ARGS), None, time.monotonic(), LONG_ENOUGH, lambda _: None),
    )
    found._round = lambda running: {s: slowdowns[s] * rng.lognormal(0, noise) for s in running}
    found.rough_s = {s: 1e-3 * seconds for s, seconds in found._round(slowdowns).items()}
    found.tried = {s: Candidate(s, "", temp_bytes=1, seconds=t) for s, t in found.rough_s.items()}
    return found.race()


EQUALS = dict.fromkeys([PLAIN, STOCK, STEP, BINOMIAL, *(Setting(unroll=k) for k in (1, 2, 4))], 1.0)


@pytest.mark.parametrize("noise", [0.05, 0.5])
def test_noise_alone_seldom_brings_a_change(noise):
    advised = [advice_from_noise(EQUALS, seed, noise).best.setting for seed in range(20)]
    assert advised.count(PLAIN) >= 19


def test_a_real_gain_is_advised_and_a_doubtful_one_is_named():
    advice = advice_from_noise(EQUALS | {STEP: 0.85}, 0, noise=0.1)
    assert advice.best.setting == STEP and advice.best.speedup.low > 1.03
    verdicts = [advice_from_noise(EQUALS | {STEP: 0.93}, seed, 0.25).verdict for seed in range(5)]
    assert any(v.startswith("Keep plain") and "could not tell whether" in v for v in verdicts)


def test_it_says_what_it_did_not_try_and_what_would_finish():
    advice = loopcost.tune(make_step, *ARGS, budget=1e-3, progress=False)
    assert re.search(
        r"tried 1 of \d+ settings, with unroll 1\. Not tried: loopcost", advice.coverage
    )
    assert advice.needs_s > advice.elapsed_s and "would finish" in advice.coverage
    assert "unroll" not in advice.diagnosis and "budget ended" in advice.verdict


def test_a_while_loop_is_tuned_for_unroll_and_memory(monkeypatch):
    def make_step(loop):
        def loss(w):
            def body(c):
                return c[0] + 1, jnp.tanh(w * c[1] + 0.1)

            return loop(lambda c: c[0] < 50, body, (0, jnp.ones(2048)), max_steps=900)[1].sum()

        return jax.grad(loss)

    monkeypatch.setattr(programs.Program, "sample", lambda program, calls: 1.0)
    advice = loopcost.tune(make_step, 0.5, memory="300 kB", budget=LONG_ENOUGH, progress=False)
    assert advice.best.code == "loopcost.while_loop(cond, body, init, max_steps=900, memory=300000)"
    assert advice.best.temp_bytes <= 300_000 < advice.candidates[0].temp_bytes

    def pasted(cond, body, init, max_steps):
        return eval(advice.best.code)

    assert make_step(pasted)(0.5) == pytest.approx(make_step(advice.best.scan)(0.5))
    free = loopcost.tune(make_step, 0.5, budget=LONG_ENOUGH, progress=False)
    assert {2, 4} <= {c.setting.unroll for c in free.candidates} and set(free.table.status) == {
        "ok"
    }
