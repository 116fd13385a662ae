"""`loopcost.tune` keeps its promises. Which candidate is fastest is left to the benchmark."""

import re
import time
from functools import partial

import _whole_steps
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from equinox.internal import scan as equinox_scan
from equinox.internal import while_loop as equinox_while_loop
from jax import lax
from support import assert_close, needs_nnx, temp_bytes

import loopcost
from loopcost.loops.options import parse_bytes
from loopcost.measure import program as programs
from loopcost.measure.statistics import Ratio
from loopcost.measure.timing import Effort
from loopcost.tuning import proposals, search
from loopcost.tuning.advice import Advice
from loopcost.tuning.candidate import Candidate
from loopcost.tuning.plan import Plan
from loopcost.tuning.problem import Problem
from loopcost.tuning.setting import CHECKPOINTED_SCAN, LAX_SCAN, LOOPCOST_SCAN, Setting
from loopcost.tuning.sites import Site
from loopcost.tuning.targets import ThisDevice
from loopcost.workloads import layered
from loopcost.workloads.shapes import Shape

LONG_ENOUGH = 600
BINOMIAL = partial(loopcost.scan, checkpoint="binomial")
predict = partial(loopcost.tune, budget=0, progress=False)


@pytest.fixture
def brief(monkeypatch):
    """A search that ends by itself, and in which every candidate takes the same time."""
    monkeypatch.setattr(proposals, "UNROLLS", (2,))
    monkeypatch.setattr(search, "RACING_EFFORT", Effort(0, 5, 5))
    monkeypatch.setattr(programs.Program, "sample", lambda program, calls: 1.0)
    return partial(loopcost.tune, budget=LONG_ENOUGH, progress=False)


def plan_of(setting):
    return Plan.of([Site("a line", 400, LAX_SCAN)], [setting])


def loss(w, xs, scan=lax.scan):
    return scan(lambda h, x: (jnp.tanh(w * h + x), None), jnp.zeros(256), xs)[0].sum()


LINE = f"test_tune.py:{loss.__code__.co_firstlineno + 1} in loss"
ARGS = (np.full(256, 0.5, "float32"), np.ones((400, 1), "float32"))


def test_advice_within_a_limit(brief, monkeypatch, capsys):
    ran, call = [], programs.Program.call
    monkeypatch.setattr(programs.Program, "call", lambda p: ran.append(p.temp_bytes) or call(p))
    config = dict(jax.config.values)

    advice = brief(loss, *ARGS, memory="200 KiB", progress=True)

    assert 0 < max(ran) <= 200 * 1024
    assert advice.best.temp_bytes == temp_bytes(jax.value_and_grad(advice.best.loss), *ARGS)
    assert advice.table.set_index("setting").status["lax.scan"] == "over the limit"
    assert advice.diagnosis.startswith("Saved residuals limit it")
    assert jax.config.values == config
    assert "lax.scan: over the limit" in capsys.readouterr().err
    (loop,) = advice.best.loops
    assert (loop.line, loop.length) == (LINE, 400)
    assert loop.code in repr(advice) and LINE in repr(advice)
    assert "<table" in advice._repr_html_() and "<img" in advice._repr_html_()
    by_hand = partial(loss, scan=changed_as(loop.code))
    assert temp_bytes(jax.value_and_grad(by_hand), *ARGS) == advice.best.temp_bytes
    for tuned in (advice.best.loss, by_hand):
        assert_close(jax.grad(tuned)(*ARGS), jax.grad(loss)(*ARGS))


def test_stock_jax_wins_a_tie(brief):
    advice = brief(
        loss,
        *ARGS,
        memory=temp_bytes(jax.value_and_grad(partial(loss, scan=CHECKPOINTED_SCAN)), *ARGS),
    )
    assert advice.best.loops[0].code == "...  # Wrap the body in jax.checkpoint."
    assert any(c.status == "ok" and not c.plan.needs_only_jax for c in advice.candidates)


STEPS = {
    "vmap": lambda f: lambda w, xs: jax.vmap(jax.grad(f), (0, None))(jnp.stack([w] * 5), xs),
    "second derivative": lambda f: lambda w, xs: jax.jvp(partial(jax.grad(f), xs=xs), (w,), (w,)),
}


@pytest.mark.filterwarnings("ignore:memory= limits a first derivative")
@pytest.mark.parametrize("name", STEPS)
def test_the_limit_is_for_the_whole_step_and_nothing_is_run(name, monkeypatch):
    monkeypatch.delattr(programs.Program, "call")
    step, shapes = STEPS[name], jax.eval_shape(lambda: ARGS)
    limit = temp_bytes(step(loss), *ARGS) // 25
    advice = loopcost.tune(loss, *shapes, step=step, memory=limit, progress=False)
    assert advice.best.temp_bytes == temp_bytes(step(advice.best.loss), *ARGS) <= limit
    assert len(advice.candidates) <= 5 and "predicted" in advice.verdict


@needs_nnx
@pytest.mark.slow
def test_the_limit_is_for_one_device_of_a_mesh():
    model = _whole_steps.sharded_language_model(layers=6, width=16)
    by_hand = loopcost.with_scan(model.loss, CHECKPOINTED_SCAN)
    limit = temp_bytes(model.step(by_hand), *model.args)
    advice = predict(model.loss, *model.args, step=model.step, memory=limit)
    assert advice.best.temp_bytes == temp_bytes(model.step(advice.best.loss), *model.args) <= limit


def stack_of_layers(weights, h):
    def layer(h, w):
        return h + jax.nn.gelu(jax.nn.gelu(h @ w) ** 2) @ w.T, None

    def step(h, _):
        return lax.scan(layer, h, weights)[0], None

    return lax.scan(step, h, length=3)[0].sum()


def test_each_loop_gets_a_setting_of_its_own():
    args = jnp.full((7, 16, 64), 0.01), jnp.ones((512, 16))
    limit = temp_bytes(jax.grad(stack_of_layers), *args) // 3
    advice = predict(stack_of_layers, *args, memory=limit)
    outer, inner = advice.best.loops
    assert outer.length == 3 and "Write it as a Python loop" in outer.code
    assert (inner.length, inner.setting.family) == (7, "jax.checkpoint")
    assert_close(
        jax.jit(jax.grad(advice.best.loss))(*args), jax.jit(jax.grad(stack_of_layers))(*args)
    )


def test_a_python_loop_keeps_the_order_of_a_reversed_scan():
    def sums(xs):
        return lax.scan(lambda total, x: (2 * total + x, total), 0.0, xs, reverse=True)

    asked, xs = Problem(sums, lambda f: f, (jnp.ones(3),)), jnp.arange(3.0)
    assert_close(Plan.of(asked.sites, [Setting("Python loop")]).apply(sums)(xs), sums(xs))


def test_the_tuned_loss_refuses_other_loops():
    tuned = predict(loss, *ARGS).best.loss
    assert np.isfinite(tuned(2 * ARGS[0], ARGS[1]))
    with pytest.raises(ValueError, match=r"tuned for other loops.*400 steps.*800 steps"):
        tuned(ARGS[0], np.tile(ARGS[1], (2, 1)))


@pytest.mark.parametrize(("width", "length"), [(256, 199), (64, 400), (256, 3)])
def test_the_tuned_loss_takes_shorter_sequences_and_smaller_batches(width, length):
    tuned = predict(wide, *ARGS, memory="100 kB").best.loss
    args = ARGS[0][:width], ARGS[1][:length]
    assert_close(jax.jit(jax.grad(tuned))(*args), jax.jit(jax.grad(wide))(*args))
    assert temp_bytes(jax.value_and_grad(tuned), *args) <= 100_000


def test_it_reaches_our_scan_inside_a_jit_that_has_been_called():
    ours = jax.jit(partial(loss, scan=BINOMIAL))
    expected = jax.grad(ours)(*ARGS)
    advice = predict(ours, *ARGS)
    assert [(loop.line, loop.setting.stock) for loop in advice.best.loops] == [(LINE, True)]
    assert_close(jax.grad(advice.best.loss)(*ARGS), expected)
    assert temp_bytes(jax.grad(ours), *ARGS) < advice.best.temp_bytes / 4


def test_no_limit_is_offered_to_set_by_hand_inside_a_vmap():
    def batched(w, xs):
        return jax.vmap(loss, (0, None))(jnp.stack([w] * 8), xs).sum()

    (loop,) = predict(batched, *ARGS, memory="200 kB").best.loops
    assert loop.setting.memory and "Use best.loss, since inside a vmap," in loop.code


def test_a_counted_while_loop_stays_jaxs_unless_it_is_reversed():
    def power(w, n):
        return lax.fori_loop(0, n, lambda _, x: w * x, 1.0)

    args = 2.0, jnp.int32(5)
    assert predict(power, *args, step=jax.jacfwd).best.loops[0].setting.stock
    reversed_ = predict(power, *args).best
    assert reversed_.loops[0].setting.name == "loopcost.while_loop"
    assert jax.jit(jax.grad(reversed_.loss))(*args) == 80


def test_a_while_loop_is_tuned_for_unroll_and_memory(brief):
    def stopping(w):
        def body(c):
            return c[0] + 1, jnp.tanh(w * c[1] + 0.1)

        start = 0, jnp.ones(2048)
        return loopcost.while_loop(lambda c: c[0] < 50, body, start, max_steps=900)[1].sum()

    advice = brief(stopping, 0.5, memory="300 kB")
    (loop,) = advice.best.loops
    assert f"set memory={loop.setting.memory}" in loop.code
    assert loop.line.endswith(" in stopping")
    assert advice.best.temp_bytes <= 300_000 < advice.candidates[0].temp_bytes
    assert any(c.status == "ok" and "unroll=2" in c.plan.name for c in advice.candidates)


def test_fuse_is_advised_only_where_timing_shows_a_gain(brief, monkeypatch):
    def sorting(w):
        return lax.scan(lambda h, _: (jnp.sort(jnp.sin(h + w)), None), w, length=12)[0][0]

    def sample(program, calls):
        return 1.0 if " sort(" in program.executable.as_text() else 0.2

    w = jnp.arange(4.0)
    assert not predict(sorting, w).best.plan.is_fused
    assert not brief(sorting, w).best.plan.is_fused
    monkeypatch.setattr(programs.Program, "sample", sample)
    assert brief(sorting, w).best.code.endswith("loss = loopcost.fuse(loss)")


def test_a_wrong_candidate_is_never_advised(brief, monkeypatch):
    def miscounting(self, f, *args, scan=Setting._scan, **options):
        final, ys = scan(self, f, *args, **options)
        return jax.tree.map(lambda leaf: leaf + (self == CHECKPOINTED_SCAN), final), ys

    monkeypatch.setattr(Setting, "_scan", miscounting)
    advice = brief(loss, *ARGS)
    assert advice.table.set_index("setting").status["jax.checkpoint"] == "wrong"
    assert advice.verdict.startswith("Keep plain lax.scan")


def test_nothing_fits():
    advice = predict(loss, *ARGS, memory=100)
    assert advice.best is None and "outside every loop" not in advice.verdict
    assert f"({advice.table.temp_bytes.min():,.0f} bytes)" in advice.verdict
    assert "Nothing fits" in repr(advice) and "Nothing fits" in advice._repr_html_()
    assert predict(loss, *ARGS, memory=advice.table.temp_bytes.min()).best


@pytest.mark.slow
def test_near_the_least_a_rung_that_is_much_faster_is_not_passed_over():
    wave = _whole_steps.wave_inversion()
    advise = partial(predict, wave.loss, *wave.args, step=wave.step)
    least = advise(memory=1).table.temp_bytes.min()
    assert advise(memory=int(1.2 * least)).best.temp_bytes > 1.05 * least


def two_in_a_row(w, xs, first=lax.scan, second=lax.scan):
    h, _ = first(lambda h, x: (jnp.tanh(w * h + x), None), w, xs)
    return second(lambda h, _: (jnp.sin(jnp.outer(h, w)).mean(0), None), h, length=40)[0].sum()


@pytest.mark.slow
def test_loops_of_unlike_sizes_each_get_their_own_least():
    first, second = (partial(loopcost.scan, memory=size) for size in (20_000, 900_000))
    by_hand = jax.value_and_grad(partial(two_in_a_row, first=first, second=second))
    assert predict(two_in_a_row, *ARGS, memory=int(1.02 * temp_bytes(by_hand, *ARGS))).best


def test_the_checkpoints_of_a_gradient_inside_the_loss_are_not_lost():
    def penalty(w, xs):
        return jnp.sum(jax.grad(partial(loss, scan=BINOMIAL))(w, xs) ** 2)

    assert predict(penalty, *ARGS, memory=temp_bytes(jax.value_and_grad(penalty), *ARGS)).best


def test_it_says_when_the_memory_lies_outside_every_loop():
    def with_a_large_head(w, xs):
        logits = jnp.outer(w, jnp.arange(8192.0)) * loss(w, xs[:20])
        return jnp.sum(jnp.sort(logits) * logits)

    assert "outside every loop" in predict(with_a_large_head, *ARGS, memory="1 MB").verdict


@needs_nnx
def test_a_model_that_the_step_updates_in_place():
    nnx = pytest.importorskip("flax.nnx")

    def of_a_cell(cell):
        return lax.scan(lambda h, _: (jnp.tanh(cell(h)), None), jnp.ones(64), length=99)[0].sum()

    def descend(loss):
        def step(cell):
            cell.kernel[...] -= nnx.grad(loss)(cell)["kernel"][...]

        return step

    cell = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    before = cell.kernel[...]
    advice = loopcost.tune(of_a_cell, cell, step=descend, budget=1e-3, progress=False)
    assert advice.candidates[0].temp_bytes > 99 * 64 * 4 and (cell.kernel[...] == before).all()


def test_static_arguments_and_a_shared_infinity_are_no_trouble(brief):
    def dropping(dropout, key, n):
        h, _ = lax.scan(lambda h, _: (dropout(h, key=key), None), jnp.ones(8), length=n)
        return h, jnp.log(0 * h)

    advice = brief(dropping, eqx.nn.Dropout(0.1), jax.random.key(0), 3, step=lambda f: f)
    assert set(advice.table.status) == {"ok"}


def test_a_spent_budget_still_finds_what_fits_and_says_what_would_finish():
    advice = loopcost.tune(loss, *ARGS, memory="200 KiB", budget=1e-3, progress=False)
    assert advice.best.temp_bytes <= 200 * 1024 and "budget ended" in advice.verdict
    assert advice.needs_s > advice.elapsed_s and "Not tried: " in advice.coverage


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (lambda w, xs: w.sum(), {}, "no loop that tune can reach"),
        (lambda scan: jax.grad(loss), {}, r"TypeError.*loopcost.tune\(loss, params"),
        (lambda w, xs: lax.while_loop(lambda x: x < 9, jnp.exp, w[0]), {}, "loopcost.while_loop"),
        (loss, {"memory": "lots"}, "memory must be"),
        (loss, {"memory": -1}, "memory must be"),
        (loss, {"memory": 0.8}, "less than a byte"),
        (loss, {"card": "V9"}, "choose from T4"),
        (loss, {"trips": 3}, "give card= too"),
        (lambda w, xs: (loss(w, xs), {"w": w}), {}, "has_aux=True"),
        (loss, {"budget": -1}, "budget must be"),
    ],
)
def test_bad_input_names_the_cause(function, options, cause):
    with pytest.raises(ValueError, match=cause):
        loopcost.tune(function, *ARGS, **options)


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
    ("setting", "held", "speedup", "limit"),
    [
        (Setting("lax.scan", unroll=4), 1000, 2.0, "Overhead per step"),
        (CHECKPOINTED_SCAN, 100, 2.0, "Saved residuals"),
        (CHECKPOINTED_SCAN, 990, 2.0, "The body"),
        (Setting("lax.scan", unroll=4), 1000, 1.05, "The body"),
        (CHECKPOINTED_SCAN, 1000, 1.05, "These timings do not show"),
    ],
)
def test_the_diagnosis_follows_the_measurements(setting, held, speedup, limit):
    plain = Candidate(None, plan_of(LAX_SCAN), temp_bytes=1000, seconds=1.0)
    best = Candidate(None, plan_of(setting), temp_bytes=held, speedup=Ratio(*[speedup] * 3))
    assert Advice(best, [plain, best], None, 1.0).diagnosis.startswith(limit)


def wide(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(w * h + x), None), w, xs)[0].sum()


@pytest.mark.codegen
def test_advice_for_a_card_leaves_room_as_jaxs_allocator_does(monkeypatch):
    def shapes(width):
        return [jax.ShapeDtypeStruct(shape, "float32") for shape in [(width,), (400, 1)]]

    held = loopcost.explain(jax.value_and_grad(wide), *shapes(1 << 20)).total_bytes
    args = shapes(((69 << 30) // held) << 20)
    monkeypatch.setattr("loopcost.measure.machine.ALLOCATOR_GROWS", True)
    assert predict(wide, *args, card="H100").candidates[0].status == "ok"
    monkeypatch.setattr("loopcost.measure.machine.ALLOCATOR_GROWS", False)
    advice = predict(wide, *args, card="H100")
    plain, best = (loopcost.explain(jax.value_and_grad(f), *args) for f in (wide, advice.best.loss))
    assert 79 << 30 > plain.total_bytes > 0.75 * (79 << 30) > best.total_bytes
    assert best.temp_bytes == advice.best.temp_bytes
    assert "predicted time" in repr(advice) and "Compiled for the H100" in advice.verdict


@pytest.mark.codegen
def test_a_sharded_model_is_sized_with_no_gpu():
    shared = jax.NamedSharding(jax.sharding.AbstractMesh((8,), ("d",)), jax.P("d"))
    w = jax.ShapeDtypeStruct((1 << 28,), "float32", sharding=shared)
    advice = predict(
        wide, w, jax.ShapeDtypeStruct((400, 1), "float32"), card="H100", memory="8 GiB"
    )
    assert advice.best.temp_bytes <= 8 << 30 and "all-reduce" in advice.verdict


@pytest.mark.codegen
def test_advice_for_a_card_says_when_the_arguments_alone_do_not_fit():
    args = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(1 << 20,), (4096, 1 << 20)]]
    assert "results alone take 16.0 GiB" in predict(wide, *args, card="T4").verdict


@pytest.mark.codegen
def test_advice_for_a_card_predicts_no_time_for_a_loop_of_unknown_length():
    growing = lambda w: loopcost.while_loop(lambda x: x < 9, lambda x: w * x, w)  # noqa: E731
    advice = loopcost.tune(growing, 1.1, card="H100", progress=False)
    assert advice.best.seconds is None and "Keep" not in advice.verdict
    assert re.search(r"while loop in .*test_tune.py.* Give trips=", advice.verdict)
    assert predict(growing, 1.1, card="H100", trips=20).best.seconds


def raced(slowdowns, seed, noise):
    """The races alone, among candidates whose true times are known."""
    rng, asked = np.random.default_rng(seed), Problem(loss, jax.grad, ARGS)
    target, by_name = ThisDevice(asked, None, True), {p.name: s for p, s in slowdowns.items()}
    target.bench.race = lambda names: {n: by_name[n] * rng.lognormal(0, noise, 60) for n in names}
    found = search._Search(target, time.monotonic(), LONG_ENOUGH, lambda _: None)
    found.proposals.rivals = lambda *_: []
    found.tried |= {plan: Candidate(asked, plan, seconds=1e-3) for plan in slowdowns}
    best = found._refined(rng.choice(list(slowdowns)))
    table = Advice(None, list(found.tried.values()), None, 1.0).table
    assert table.seconds.is_monotonic_increasing and table.speedup.is_monotonic_decreasing
    return best, found.in_doubt


SETTINGS = [LAX_SCAN, CHECKPOINTED_SCAN, LOOPCOST_SCAN, *(Setting(unroll=k) for k in (2, 4, 8, 16))]
EQUALS = {plan_of(setting): 1.0 for setting in SETTINGS}
FIRST, _, OURS, *_ = EQUALS


@pytest.mark.parametrize("noise", [0.05, 0.5])
@pytest.mark.slow
def test_noise_alone_seldom_brings_a_change(noise):
    assert [raced(EQUALS, seed, noise)[0] for seed in range(20)].count(FIRST) >= 19


def test_a_real_gain_is_advised_and_a_doubtful_one_is_named():
    assert raced(EQUALS | {OURS: 0.85}, 0, noise=0.1)[0] == OURS
    assert (FIRST, OURS) in [raced(EQUALS | {OURS: 0.93}, seed, 0.25) for seed in range(5)]


def under_its_own_checkpoint(w, xs):
    return lax.scan(jax.checkpoint(lambda h, x: (jnp.tanh(w * h + x), None)), w, xs)[0].sum()


def mapped(w, xs):
    return lax.map(lambda x: jnp.tanh(w * x).sum(), xs).sum()


def in_a_library(w, xs):
    return equinox_scan(lambda h, x: (jnp.tanh(w * h + x), None), w, xs, kind="lax")[0].sum()


def while_in_a_library(w, xs):
    def step(c):
        return c[0] + 1, jnp.tanh(w * c[1] + xs[0])

    return equinox_while_loop(lambda c: c[0] < xs.size, step, (0, w), kind="lax")[1].sum()


def counted(w, xs):
    return lax.fori_loop(0, 400, lambda i, h: jnp.tanh(w * h + xs[i]), w).sum()


def ours_with_options(w, xs):
    return loss(w, xs, BINOMIAL)


UNROLLED = Setting("lax.scan", unroll=4)


@pytest.mark.parametrize(
    ("function", "setting", "change"),
    [
        (wide, LAX_SCAN, "Keep it as it is."),
        (
            counted,
            Setting("lax.scan", "step", 4),
            "Wrap the body in jax.checkpoint, and set unroll=4.",
        ),
        (counted, LOOPCOST_SCAN, "Write it with loopcost.scan."),
        (under_its_own_checkpoint, UNROLLED, "Set unroll=4."),
        (mapped, UNROLLED, "Write it with lax.scan, and set unroll=4."),
        (
            in_a_library,
            CHECKPOINTED_SCAN,
            "In the loop that scan makes, wrap the body in jax.checkpoint.",
        ),
        (partial(loss, scan=partial(lax.scan, unroll=8)), CHECKPOINTED_SCAN, "and set unroll=1."),
        (ours_with_options, LAX_SCAN, "Call lax.scan without"),
    ],
)
def test_the_code_is_the_change_and_not_the_call(function, setting, change):
    (site,) = Problem(function, jax.value_and_grad, ARGS).sites
    assert change in site.code(setting) and "length" not in site.code(setting)


def test_a_while_loop_in_a_library_is_named():
    (loop,) = predict(while_in_a_library, *ARGS).best.loops
    assert "the loop that while_loop makes, write it with loopcost.while_loop" in loop.code


def changed_as(code):
    """`lax.scan`, after the printed change."""
    options = {name: eval(value) for name, value in re.findall(r"(?i)set (\w+)=(\w+)", code)}
    of_the_checkpoint = ", ".join(re.findall(r"(?:policy|prevent_cse)=[\w.]+\w", code))
    loop = loopcost.scan if "with loopcost.scan" in code else lax.scan

    def scan(f, *args):
        if "the body in jax.checkpoint" in code:
            f = eval(f"jax.checkpoint(f, {of_the_checkpoint})", {"jax": jax, "f": f})
        return (Setting("Python loop") if "a Python loop" in code else loop)(f, *args, **options)

    return scan


@pytest.mark.parametrize("seed", range(8))
def test_the_printed_code_gives_the_same_value_and_memory(seed):
    rng = np.random.default_rng(seed)
    length, (reverse, has_xs, has_ys) = int(rng.choice([4, 45])), rng.random(3) < 0.5

    def written_with(scan):
        def function(w, xs):
            def f(h, x):
                h = jnp.tanh(w @ h + (0.1 if x is None else x))
                return h, h[0] if has_ys else None

            h, ys = scan(f, w[0], xs if has_xs else None, length, bool(reverse))
            return h.sum() + (ys @ xs[:, 0] if has_ys else 0)

        return function

    args = tuple(rng.normal(size=shape).astype("float32") / 4 for shape in [(16, 16), (length, 1)])
    asked = Problem(written_with(lax.scan), jax.value_and_grad, args)
    offering = proposals.Proposals(asked, ThisDevice(asked, None, False).rates, {})
    plans = [Plan.of(asked.sites, [s]) for s in offering.schedules(asked.sites[0], LAX_SCAN)]
    plans += offering.refinements(rng.choice(plans)) + offering.memory_limits_to_try[:1]
    for plan in rng.choice([plan for plan in plans if not plan.is_fused], 2, replace=False):
        measured = Candidate(asked, plan)
        steps = map(
            jax.value_and_grad, (measured.loss, written_with(changed_as(measured.loops[0].code)))
        )
        ours, theirs = (programs.build(step, args) for step in steps)
        assert_close(theirs.call()[0], ours.call()[0])
        assert theirs.temp_bytes == ours.temp_bytes, plan


def test_the_advice_leads_with_the_change_that_always_works():
    text = repr(predict(in_a_library, *ARGS, memory="200 kB"))
    assert text.index("loss = advice.best.loss") < text.index("# At test_tune.py")


def test_a_folder_of_the_users_is_not_taken_for_ours(tmp_path):
    file = tmp_path / "loopcost-tuning" / "model.py"
    names = {"lax": lax}
    source = "def loss(w):\n  h = lax.scan(f, w, length=9)[0]\n  return lax.scan(f, h, length=9)[0]"
    exec(compile(f"{source}\nf = lambda h, _: (h * h, None)", file, "exec"), names)
    lines = [loop.line for loop in predict(names["loss"], 0.5).best.loops]
    assert lines == ["model.py:2 in loss", "model.py:3 in loss"]


def relax(a):
    return lax.scan(lambda h, _: (jnp.linalg.solve(a + h, a), None), a, length=200)[0].sum()


def test_no_checkpoint_is_offered_if_nothing_is_differentiated(brief):
    advice = brief(relax, 2 * jnp.eye(3), step=lambda f: f)
    assert len(advice.candidates) > 2 and "checkpoint" not in str(list(advice.table.setting))
    assert not any(c.plan.has_a_limit for c in advice.candidates)


def test_it_says_what_to_pass_if_the_gradient_is_already_taken():
    advice = predict(jax.grad(loss), *ARGS, step=lambda f: f, memory="60 kB")
    assert "Give tune the loss" in advice.verdict and "The body" not in advice.diagnosis


def test_it_says_when_the_stacked_outputs_are_what_does_not_fit():
    def keeping_all(w, xs):
        _, states = lax.scan(lambda h, x: (jnp.tanh(w * h + x),) * 2, w, xs)
        return jnp.sum(states * states[::-1])

    advice = predict(keeping_all, *ARGS, memory="100 kB")
    assert "stacked outputs" in advice.verdict and "The body" not in advice.diagnosis


def test_a_timed_search_finds_fuse_even_behind_a_custom_rule():
    """By the real clock. It gains several times, so noise cannot hide it."""
    solver = jax.custom_jvp(relax)
    solver.defjvp(partial(jax.jvp, relax))
    advice = loopcost.tune(solver, 2 * jnp.eye(2), budget=LONG_ENOUGH, progress=False)
    assert advice.best.code == "loss = loopcost.fuse(loss)" and not advice.best.loops
    assert "lapack" not in jax.jit(advice.best.loss).lower(jnp.eye(2)).as_text()


@pytest.mark.parametrize(("budget", "expected"), [(15, (OURS, None)), (1, (FIRST, OURS))])
def test_with_little_time_left_a_much_faster_plan_is_raced_or_at_least_named(budget, expected):
    asked, times = Problem(loss, jax.grad, ARGS), EQUALS | {OURS: 0.3}
    target, by_name = ThisDevice(asked, None, True), {p.name: s for p, s in times.items()}
    target.bench.race = lambda names: {name: [by_name[name]] * 5 for name in names}
    found = search._Search(target, time.monotonic(), budget, lambda _: None)
    found.tried |= {plan: Candidate(asked, plan, seconds=s) for plan, s in times.items()}
    assert (found._raced(FIRST), found.in_doubt) == expected


def test_fuse_is_tried_first_on_the_loop_as_it_is_written():
    advice = loopcost.tune(relax, 2 * jnp.eye(3), budget=1e-3, progress=False)
    assert advice.untried[0].name == "lax.scan, fused"


def test_a_while_loop_that_no_gradient_passes_through_stays_jaxs():
    def after_a_burn_in(w, xs, n):
        h = lax.fori_loop(0, n, lambda _, h: jnp.sin(h), lax.stop_gradient(w))
        return lax.fori_loop(0, n, lambda _, h: jnp.tanh(w * h), h).sum()

    loops = predict(after_a_burn_in, *ARGS, jnp.int32(5)).best.loops
    assert [loop.setting.function for loop in loops] == ["lax.while_loop", "loopcost.while_loop"]


def test_a_loss_with_no_loop_of_its_own_is_kept_in_plain_words():
    solver = jax.custom_jvp(relax)
    solver.defjvp(partial(jax.jvp, relax))
    assert predict(solver, 2 * jnp.eye(2)).verdict.startswith("Keep the loss as it is written.")


@needs_nnx
def test_an_nnx_user_is_told_a_step_that_works():
    nnx = pytest.importorskip("flax.nnx")
    args = nnx.RNN(nnx.GRUCell(4, 4, rngs=nnx.Rngs(0))), jnp.ones((2, 8, 4))
    with pytest.raises(ValueError, match=r"step=nnx\.value_and_grad"):
        predict(lambda model, x: model(x).sum(), *args)
    assert predict(lambda model, x: model(x).sum(), *args, step=nnx.value_and_grad).best


@pytest.mark.codegen
def test_cudnns_attention_is_named_and_no_other_call_is_advised():
    def attending(q):
        def step(h, _):
            return jax.nn.dot_product_attention(h, h, h, implementation="cudnn"), None

        return lax.scan(step, q, length=4)[0].sum()

    with pytest.raises(ValueError, match="cuDNN's attention") as refusal:
        predict(attending, jax.ShapeDtypeStruct((2, 128, 4, 64), "bfloat16"), card="H100")
    assert "Give tune" not in str(refusal.value)


@pytest.mark.xfail(
    jax.__version_info__ >= (0, 12, 2),
    reason="there the shapes put it within a tie of the outer scan, which is simpler",
    strict=True,
)
def test_the_second_threads_model_gets_the_reports_advice_within_three_compiles():
    of_scans, (weights, _, tokens) = layered.loss_and_arguments(Shape(5, 96, 128, 2, "float32", 7))
    advice = predict(partial(of_scans, lax.scan, lax.scan), weights, tokens)
    assert "Python loop / jax.checkpoint" in [c.plan.name for c in advice.candidates[:3]]
