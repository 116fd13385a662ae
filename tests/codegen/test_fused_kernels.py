"""`fuse`'s GPU kernels, compiled by NVRTC and NVIDIA's assembler, and as `explain` reports them."""

import re
import subprocess

import jax
import jax.numpy as jnp
import kernel_cases as cases
import pandas as pd
import pytest
from emulator import with_threads
from jax import lax

import loopcost
from loopcost import shipped
from loopcost._jax import avals
from loopcost.codegen.compiler import _tool
from loopcost.codegen.explanation import FUSED_STEPS, RANGE_OF_A_FUSED_LOOP
from loopcost.fusing.kernel import as_it_is, nvrtc, outcomes, planning
from loopcost.fusing.kernel.source import Kernel
from loopcost.workloads import field, filters, recurrent, small

pytestmark = pytest.mark.codegen
TURING_AMPERE_HOPPER = "sm_75", "sm_80", "sm_90"
STEPS = 1000


def kernels_of(function, *args):
    with avals.for_a_card(True), outcomes.recording() as recorded:
        jax.jit(loopcost.fuse(function)).trace(*args).lower(lowering_platforms=("cuda",))
    return [outcome.result for outcome in recorded if isinstance(outcome.result, Kernel)]


def assembled(kernel, architecture, folder):
    """The assembler's log."""
    (folder / "loop.ptx").write_text(nvrtc.to_ptx(kernel.source))
    command = [_tool("ptxas"), "-v", "-arch", architecture, "loop.ptx", "-o", "loop.cubin"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    "name", ["uint8", "int64", "float16", "float64", "complex64", "reductions", "large carries"]
)
def test_the_assembler_accepts_the_kernel_for_each_architecture(name, tmp_path):
    with (
        jax.enable_x64(name in cases.ON_ELEMENTS),
        with_threads(1 if name in cases.ON_ELEMENTS else 64),
    ):
        function, args = (cases.ON_ELEMENTS | cases.ON_ARRAYS)[name]()
        (kernel,) = kernels_of(function, *args)
    for architecture in TURING_AMPERE_HOPPER:
        assert "registers" in assembled(kernel, architecture, tmp_path)


def of_a_scan(loop):
    return loop.make_step(lax.scan), loop.args


def of_a_loss(problem):
    return jax.value_and_grad(problem.loss), problem.args


TIMED_ON_AN_H100 = {
    "map": lambda: of_a_scan(small.scalar_map(10 * STEPS)),
    "ring": lambda: of_a_scan(recurrent.ode(STEPS, 128)),
    "rnn32": lambda: of_a_scan(recurrent.rnn(STEPS, 32)),
    "rnn128": lambda: of_a_scan(recurrent.rnn(STEPS, 128)),
    "gru": lambda: of_a_scan(recurrent.gru(STEPS // 2)),
    "kalman4-value": lambda: filters.kalman(STEPS, 4),
    "kalman4": lambda: of_a_loss(filters.kalman(STEPS, 4)),
    "kalman12": lambda: of_a_loss(filters.kalman(STEPS, 12)),
    "chain": lambda: of_a_loss(filters.rigid_chain(STEPS, 4)),
    "stiff": lambda: of_a_loss(filters.implicit_euler(STEPS, 4)),
}


@pytest.mark.parametrize("name", TIMED_ON_AN_H100)
def test_the_decision_agrees_with_what_an_h100_measured(name, monkeypatch, tmp_path):
    measured = pd.read_csv(shipped.PROTOTYPE).set_index(["loop", "variant"]).seconds[name]
    least, best_kernel = [], planning.best_kernel

    def noting(loop, least_seconds):
        least.append(least_seconds(0))
        return best_kernel(loop, least_seconds)

    monkeypatch.setattr(planning, "best_kernel", noting)
    function, args = TIMED_ON_AN_H100[name]()
    kernels = kernels_of(function, *args)
    assert 0 < sum(least) <= measured["fuse at c31bb3e"]
    if measured["prototype kernel"] > measured["as written"]:
        assert not kernels
        return
    assert len(kernels) == len(least)
    h100 = planning.Processor(132, 1.98, 64)
    low, high = RANGE_OF_A_FUSED_LOOP
    assert (
        low < measured["prototype kernel"] / sum(k.timing.seconds(h100, 0) for k in kernels) < high
    )
    for kernel in kernels:
        spilled = re.findall(r"(\d+) bytes spill", assembled(kernel, "sm_90", tmp_path))
        assert max(map(int, spilled)) <= 32


@pytest.mark.parametrize("name", field.REPORTS)
def test_a_reported_loop_takes_a_few_launches(name):
    report = field.REPORTS[name]
    function, args = (of_a_loss if report.of == "gradient" else tuple)(report.build(STEPS))
    assert loopcost.explain(loopcost.fuse(function), *args, trips=8).launches <= 100


def halvings(x):
    return lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)


def test_explain_counts_the_kernel_and_asks_for_its_trips():
    found = loopcost.explain(jax.vmap(loopcost.fuse(halvings)), jnp.ones(100))
    assert found.seconds is None and "Give trips" in repr(found)
    assert "one kernel of the loop in halvings" in repr(found)
    assert "one thread for each of 100 instances" in repr(found)
    few, many = found.with_trips(10), found.with_trips({found.loops.name[0]: 100_000})
    assert (many.launches, many.host_waits, many.uncounted) == (1, 0, [])
    assert many.seconds_range[0] < many.seconds < many.seconds_range[1]
    assert many.limit == FUSED_STEPS != few.limit and "No card has timed" in repr(many)


def test_explain_names_the_line_that_declined_a_loop():
    def step(h, _):
        return jnp.linalg.eigh(h)[1], None

    found = loopcost.explain(loopcost.fuse(lambda h: lax.scan(step, h, length=9)[0]), jnp.eye(3))
    line = step.__code__.co_firstlineno + 1
    assert re.search(
        rf"fuse makes no kernel .* in step \(test_fused_kernels.py:{line}\)", repr(found)
    )


def test_a_scan_that_is_all_written_out_has_no_trips_to_save():
    (scan,) = jax.make_jaxpr(
        lambda x: lax.scan(lambda c, _: (c * c, None), x, length=5, unroll=True)
    )(1.0).eqns
    assert as_it_is.trips_of_a_scan(scan) == 0


def test_tune_advises_fuse_for_a_card():
    loss, args = field.epidemic(400)
    advice = loopcost.tune(loss, *args, card="H100", progress=False)
    assert "loopcost.fuse(loss)" in advice.best.code
