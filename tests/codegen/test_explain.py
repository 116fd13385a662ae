"""`loopcost.explain`, on programs whose counts are known."""

import contextlib
import json
import math
import os
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from support import ROOT, python, write_run

import loopcost
from loopcost import explain
from loopcost.codegen import compiler, constants, graphs, meshes, thunks
from loopcost.codegen.cards import CARDS, card_named, card_of
from loopcost.codegen.explanation import Explanation
from loopcost.codegen.hlo import Module
from loopcost.measure import store
from loopcost.measure.records import Record
from loopcost.measure.units import format_seconds
from loopcost.study.experiments import ceilings
from loopcost.workloads import backends, mosaic, recurrent, tile
from loopcost.workloads.strategies import evaluations
from publishing.fitting import by_card

compiles = pytest.mark.codegen
VECTOR = jax.ShapeDtypeStruct((1 << 20,), "float32")
LONG_VECTOR = jax.ShapeDtypeStruct((1 << 26,), "float32")


def at_rated_speeds(found):
    """The predicted seconds on a card that reaches its datasheet, and where launching is free."""
    ideal = constants.Constants(0, 0, 0, 0, bandwidth_share=1, arithmetic_share=1, wait_s=0)
    return replace(found, known_constants=ideal).seconds


@compiles
def test_one_fused_kernel():
    found = explain(lambda x, y: jnp.sin(x) * y, VECTOR, VECTOR, card="t4")
    assert (found.launches, found.host_waits, found.flops) == (1, 0, 2 << 20)
    assert found.bytes_moved == found.total_bytes == 3 * 4 << 20
    found = explain(lambda x, y: jnp.sin(x) * y, LONG_VECTOR, LONG_VECTOR, card="t4")
    assert at_rated_speeds(found) == pytest.approx(found.bytes_moved / 320e9, rel=0.005)
    assert (found.limit, found.fits) == ("memory traffic", True)


@compiles
def test_a_scan_of_matrix_products_and_its_gradient():
    def my_loss(w, h):
        return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, length=50)[0].sum()

    w, h = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(512, 512), (4096, 512)])
    found = explain(jax.grad(my_loss), w, h)
    assert found.flops == pytest.approx(3 * 50 * 2 * 4096 * 512 * 512, rel=0.05)
    assert [name.split()[0] for name in found.loops.name] == ["my_loss", "my_loss"]
    assert list(found.loops.trips) == [50, 50] and "backward" in found.loops.name[1]
    # Writing a row of what is saved costs that row, and not the whole stack.
    assert found.loops.bytes_moved.max() < 12 * 4096 * 512 * 2


@compiles
def test_an_unknown_trip_count_is_asked_for():
    def repeat(x, n):
        return lax.fori_loop(0, n, lambda _, x: jnp.sin(x), x)

    found = explain(repeat, VECTOR, jnp.int32(3), card="RTX 4090")
    assert (found.launches, found.seconds, found.seconds_range) == (None,) * 3
    assert "Give trips" in repr(found)
    assert found.loops.launches[0] == 3  # The step, the counter and the test.
    ten, twenty = found.with_trips(10), found.with_trips({found.loops.name[0]: 20})
    assert (twenty.launches - ten.launches, ten.host_waits) == (30, 11)
    with pytest.raises(ValueError, match="no loop is named 'other'"):
        found.with_trips({"other": 1})


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


@compiles
def test_the_costliest_branch_is_the_one_with_work_even_if_both_take_a_launch():
    def sometimes(x, flags):
        def step(x, flag):
            return lax.cond(flag, lambda x: jnp.sin(x) * x, lambda x: x, x), None

        return lax.scan(step, x, flags)[0]

    found = explain(sometimes, shaped(64), shaped(10, dtype=bool))
    loop, branch = found.loops.name
    assert [found.flops, *(found.with_trips({branch: k}).flops for k in (0, 3))] == [1280, 0, 384]
    with pytest.raises(ValueError, match="reached 10 times, not 50"):
        found.with_trips({branch: 50})
    with pytest.raises(ValueError, match="known to be 10"):
        found.with_trips({loop: 3})


@compiles
def test_the_binomial_schedule_is_counted_from_its_table():
    scan = partial(loopcost.scan, checkpoint="binomial", slots=3)

    def loss(w, h):
        return scan(lambda h, _: (jnp.tanh(h @ w), None), h, length=40)[0].sum()

    found = explain(jax.grad(loss), shaped(256, 256), shaped(256, 256))
    products = evaluations(scan, 40) + 2 * 40
    assert found.flops == pytest.approx(products * 2 * 256**3, rel=0.02)


@compiles
def test_a_convolution_and_its_gradient():
    def loss(x, w):
        return jnp.sin(lax.conv(x, w, (2, 2), "SAME")).sum()

    found = explain(jax.grad(loss, (0, 1)), shaped(8, 32, 16, 16), shaped(64, 32, 3, 3))
    assert found.flops == pytest.approx(3 * 2 * (8 * 64 * 8 * 8) * (32 * 3 * 3), rel=0.01)
    assert not found.uncounted


@compiles
@pytest.mark.parametrize(
    ("dtype", "precision", "tflops", "operations"),
    [
        ("bfloat16", "default", 989, 2),
        ("int8", "default", 1978, 2),
        ("float32", "default", 494.5, 2),
        ("float32", "highest", 66.9, 2),
        ("complex64", "highest", 66.9, 8),
    ],
)
def test_a_product_runs_at_its_types_rate(dtype, precision, tflops, operations):
    summed_as = "int32" if dtype == "int8" else dtype
    product = partial(jnp.matmul, precision=precision, preferred_element_type=summed_as)
    found = explain(product, *[shaped(16384, 16384, dtype=dtype)] * 2)
    assert at_rated_speeds(found) == pytest.approx(operations * 16384**3 / tflops / 1e12, rel=0.1)


@compiles
def test_work_under_a_gather_is_counted_only_for_the_rows_taken():
    found = explain(lambda x, i: jnp.sin(x)[i], shaped(100_000, 16), shaped(10, dtype="int32"))
    assert found.flops == 160 and found.bytes_moved == 2 * 160 * 4 + 10 * 4


@compiles
def test_other_arithmetic_is_counted_or_named():
    x, rows = shaped(1024), shaped(100, dtype="int32")
    assert explain(lambda x, i: x.at[i].add(x[:100]), x, rows).flops == 100
    assert (
        explain(lambda x: lax.reduce_window(x, 0.0, lax.add, (4,), (4,), "VALID"), x).flops == 1024
    )
    found = explain(jnp.linalg.eigh, shaped(64, 64))
    assert found.uncounted == ["cusolver_syevd_ffi"] and "may be far longer" in repr(found)
    assert found.seconds_range[1] == math.inf


N = 2048


@compiles
@pytest.mark.parametrize(
    ("function", "flops"),
    [
        (jnp.linalg.cholesky, N**3 / 3),
        (lambda a: lax.linalg.lu(a)[0], 2 * N**3 / 3),
        (lambda a: lax.linalg.triangular_solve(a, a[:, :512], left_side=True), 512 * N**2),
        (jnp.linalg.qr, 8 * N**3 / 3),
        (lambda a: jnp.fft.fft(a + 0j), 5 * N**2 * 11),
    ],
)
def test_a_librarys_arithmetic_is_counted(function, flops):
    found = explain(function, shaped(N, N))
    assert found.flops == pytest.approx(flops, rel=0.05) and not found.uncounted


@compiles
@pytest.mark.parametrize("shape", [(1 << 24,), (1 << 12, 1 << 12)])
def test_a_sort_takes_several_times_as_long_as_a_copy(shape):
    sort, copy = (explain(f, shaped(*shape)) for f in (jnp.sort, jnp.negative))
    assert 4 < at_rated_speeds(sort) / at_rated_speeds(copy) < 40 and not sort.uncounted


@compiles
def test_recomputing_a_logarithm_can_cost_more_than_reading_it():
    def best_of(rewards):
        return lambda a, values: (rewards(a, values) + values).max(1)

    stored = explain(best_of(lambda table, _: table), shaped(1 << 15, 1 << 15), shaped(1 << 15))
    logs, sums = (
        explain(best_of(lambda x, y, f=f: f(x[:, None] - y)), shaped(1 << 15), shaped(1 << 15))
        for f in (lambda z: jnp.log(jnp.log(z)), jnp.abs)
    )
    assert sums.seconds < stored.seconds < logs.seconds and logs.limit == "arithmetic"


@compiles
def test_random_bits_cost_the_instructions_of_threefrys_twenty_rounds():
    found = explain(lambda key: jax.random.bits(key, LONG_VECTOR.shape), jax.random.key(0))
    issued_a_second = 132 * 128 * 1.98e9
    each = at_rated_speeds(found) * issued_a_second / LONG_VECTOR.size
    assert found.flops == 0 and 20 * 3 < each < 20 * 3 + 30


@compiles
def test_a_time_comes_with_its_range_and_a_call_is_never_free():
    found = explain(jnp.sin, shaped(8))
    low, high = found.seconds_range
    assert found.limit == "the call itself" and low < found.constants.call_s < found.seconds < high
    assert f"between {format_seconds(low)} and {format_seconds(high)}" in repr(found)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("a100", "A100"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("a100 40 GB", "A100 40GB"),
        ("A100_40gb", "A100 40GB"),
        ("rtxa5000", "RTX A5000"),
        ("NVIDIA H100 80GB HBM3", "H100"),
    ],
)
def test_cards_as_people_type_them(typed, name):
    assert card_named(typed).name == name and card_of("NVIDIA A100-PCIE-40GB") is None


@compiles
def test_donated_arguments_count_once_and_unused_ones_count():
    assert explain(jax.jit(jnp.sin, donate_argnums=0), VECTOR).total_bytes == 4 << 20
    assert explain(lambda x, _: jnp.sin(x), VECTOR, VECTOR).total_bytes == 3 * 4 << 20


@compiles
def test_a_callback_is_refused_by_name():
    with pytest.raises(
        NotImplementedError, match=r"calls Python \(debug_\w+ at \S*test_explain.py:\d+"
    ):
        explain(lambda x: jax.debug.print("{}", x) or x + 1, VECTOR)


LIBRARY_CALLS = """
ENTRY %main (a: bf16[64,32], b: bf16[32,16]) -> bf16[64,16] {
  %a = bf16[64,32]{1,0} parameter(0)
  %b = bf16[32,16]{1,0} parameter(1)
  %c = (bf16[64,16]{1,0}, s8[4096]{0}) custom-call(%a, %b), custom_call_target="__cublas$gemm", \
backend_config={"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"]}}
  ROOT %d = bf16[64,32]{1,0} custom-call(%a), custom_call_target="__cudnn$<b>"
}
"""


def test_library_calls_are_counted_or_named():
    found = Explanation(CARDS["H100"], LIBRARY_CALLS, 0, 0, 0, 0)
    assert (found.launches, found.flops, found.limit) == (2, 2 * 64 * 32 * 16, "the call itself")
    assert found.bytes_moved == 2 * (3 * 64 * 32 + 32 * 16 + 64 * 16)
    assert "not counted: __cudnn$&lt;b&gt;" in found._repr_html_()


@compiles
def test_it_needs_no_environment_and_prints_no_traceback():
    program = (
        "import jax, loopcost; print(loopcost.explain(jax.numpy.sin, jax.numpy.ones(4), card='L4'))"
    )
    done = python("-c", program, JAX_PLATFORMS="")
    assert "1 launches" in done.stdout and "Traceback" not in done.stderr, done.stderr


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr("loopcost.measure.machine.cuda_plugin", lambda: None)
    with pytest.raises(NotImplementedError, match=r"pip install '.\[codegen\]'"):
        explain(jnp.sin, VECTOR)


@compiles
def test_diffrax_is_told_its_remedy():
    diffrax = pytest.importorskip("diffrax")

    def solve(y, **options):
        term = diffrax.ODETerm(lambda t, y, _: -y)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, y, **options).ys

    with pytest.raises(NotImplementedError, match="throw=False"):
        explain(solve, shaped(8))
    assert explain(partial(solve, throw=False), shaped(8), trips=10).launches > 10


@compiles
@pytest.mark.parametrize(
    ("loop", "kernels", "graphs_a_step", "waits_a_step"),
    [
        ("scan", 2, 0, 0),
        ("scan", 8, 1, 0),
        ("while_loop", 8, 1, 1),
        ("cond", 8, *((1, 0) if graphs.COUNTS_BRANCHES else (0, 1))),
    ],
)
def test_launches_graphs_and_waits_are_counted_apart(loop, kernels, graphs_a_step, waits_a_step):
    step = partial(ceilings.LOOPS[loop], kernels, 1000)
    found = explain(step, shaped(256), shaped(dtype="int32"), trips=1000)
    assert kernels < found.launches / 1000 < kernels + 4
    assert round(found.graph_launches / 1000) == graphs_a_step
    assert round(found.host_waits / 1000) == waits_a_step


def long_body_with_a_cond(x, flags):
    def step(x, flag):
        return lax.cond(flag, jnp.sin, jnp.cos, ceilings.tiny_kernels(6, x)), None

    return lax.scan(step, x, flags)[0]


@compiles
def test_a_cond_inside_a_graph_is_no_wait():
    found = explain(long_body_with_a_cond, shaped(256), shaped(50, dtype=bool))
    assert (found.host_waits, found.graph_launches) == (0, 50)
    assert found.seconds - found.constants.call_s < 0.7 * found.launches * found.constants.launch_s


def long_body_that_slices(x, rows):
    def step(x, row):
        x = ceilings.tiny_kernels(3, x + lax.optimization_barrier(row))
        return ceilings.tiny_kernels(6, x), x

    return lax.scan(step, x, rows, reverse=True)


GRU = recurrent.gru(20, 32, 4, 8)


def scan_of_conds(branch, other=lambda x: x):
    return lambda x, flags: lax.scan(
        lambda x, flag: (lax.cond(flag, branch, other, x), None), x, flags
    )[0]


def kernels(count):
    return partial(ceilings.tiny_kernels, count)


def with_an_inner_loop(x):
    return kernels(6)(lax.fori_loop(0, 9, lambda _, x: kernels(6)(x), x))


ROW, FLAGS = shaped(256), shaped(50, dtype=bool)
PROGRAMS = {
    "a cond in a long body": (long_body_with_a_cond, (ROW, FLAGS)),
    "slices": (long_body_that_slices, (ROW, shaped(50, 256))),
    "a GRU": (GRU.make_step(lax.scan), GRU.args),
    "binomial": (GRU.make_step(partial(loopcost.scan, checkpoint="binomial")), GRU.args),
    "a cond of eight": (scan_of_conds(kernels(8)), (ROW, FLAGS)),
    "a cond of one": (partial(ceilings.LOOPS["cond"], 1, 50), (ROW, shaped(dtype="int32"))),
    "a cond of two": (partial(ceilings.LOOPS["cond"], 2, 50), (ROW, shaped(dtype="int32"))),
    "a loop in a branch": (scan_of_conds(with_an_inner_loop, kernels(7)), (ROW, FLAGS)),
}


@compiles
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_the_graphs_are_those_in_xlas_own_dump(name):
    function, args = PROGRAMS[name]
    with compiler.tracing_for(CARDS["H100"]) as card:
        lowered = jax.jit(function).lower(*meshes.typed_on(card.mesh, args))
        dumped, module = thunks.sequence(lowered), Module(lowered.compile().as_text())

    def ours(name, is_passed_over=False):
        runs = graphs.runs(module, name, is_passed_over)
        outside = [op for is_graph, run in runs if not is_graph for op in run]
        controls = [op for op in outside if op.opcode in ("while", "conditional")]
        inner = (ours(c, graphs.passes_over(module, op)) for op in controls for c in op.inside)
        return sum(is_graph for is_graph, _ in runs) + sum(inner)

    assert "kWhile" in dumped and ours(module.entry) == dumped.count("kCommandBuffer")


@compiles
def test_float64_runs_at_its_own_rate():
    with jax.enable_x64():
        found = explain(jnp.matmul, *[shaped(8192, 8192, dtype="float64")] * 2, card="RTX 4090")
    assert at_rated_speeds(found) == pytest.approx(2 * 8192**3 / (82.6e12 / 64), rel=0.05)


def test_measured_constants_replace_assumed_ones_and_are_named(tmp_path, monkeypatch):
    def steps(graphs, **step_s):
        records = [
            Record(f"{loop} {k}", samples_s=[100 * seconds(k)], family=loop, options={"kernels": k})
            for loop, seconds in step_s.items()
            for k in (1, 8, 32)
        ]
        return "ceilings", {"sweep": "steps", "n": 100, "graphs": graphs}, records

    points = [
        steps(False, scan=lambda k: 3e-6 * (k + 1), while_loop=lambda k: 3e-6 * (k + 2) + 20e-6),
        steps(True, scan=lambda k: 4e-6 + 1e-6 * (k + 1)),
        ("ceilings", {"sweep": "call"}, [Record("one tiny kernel", samples_s=[30e-6])]),
        (
            "ceilings",
            {"sweep": "copy", "place": "out of cache"},
            [Record("copy", samples_s=[1.0], facts={"bytes_moved": 0.9 * 3352e9})],
        ),
    ]
    write_run(tmp_path / "card", points, platform="gpu", device="NVIDIA H100 80GB HBM3")
    (tmp_path / "constants.json").write_text(
        json.dumps(by_card(store.read_runs(tmp_path / "card")))
    )
    monkeypatch.setattr("loopcost.shipped.CONSTANTS", tmp_path / "constants.json")
    found = constants.for_card.__wrapped__(CARDS["H100"])
    times = found.launch_s, found.wait_s, found.graph_launch_s
    assert times == pytest.approx((3e-6, 20e-6, 4e-6), rel=0.01)
    best_cases = constants.measured_on(CARDS["H100"])
    assert best_cases["graph_kernel_s"] == pytest.approx(1e-6, rel=0.01)
    assert best_cases["bandwidth_share"] == pytest.approx(0.9)
    text = repr(Explanation(CARDS["H100"], LIBRARY_CALLS, 0, 0, 0, 0, known_constants=found))
    assert "Measured: 30.0 µs for a call, 3.00 µs for a launch" in text
    assert found.bandwidth_share == constants.fitted().bandwidth_share and "Assumed" not in text
    assert f"{found.arithmetic_share:.0%} for" in text.partition("Fitted to reported times")[2]
    assert not constants.for_card.__wrapped__(CARDS["A100"]).measured


def moving_average(steps, unroll=1, interpret=False):
    def kernel(x_ref, y_ref):
        def step(j, mean):
            return 0.9 * mean + 0.1 * x_ref[j]

        y_ref[...] = loopcost.pallas.fori_loop(0, steps(), step, jnp.zeros(128), unroll=unroll)

    options = {"compiler_params": backends.triton_params(interpret), "interpret": interpret}
    return pl.pallas_call(kernel, shaped(128), grid=(4,), **options)


@compiles
def test_an_interpreted_kernel_warns_and_is_given_no_machine_code():
    with pytest.warns(UserWarning, match="interpret=True"):
        assert not explain(moving_average(lambda: 256, interpret=True), shaped(256, 128)).kernels


@compiles
def test_a_causal_loop_that_the_assembler_has_unrolled_is_followed():
    program = (
        "import test_explain as t;"
        "causal = t.moving_average(lambda: 64 * (t.pl.program_id(0) + 1));"
        "print(t.explain(causal, t.shaped(256, 128)).kernels[0].instructions['memory'])"
    )
    # The other tests compile with no optimization.
    paths = os.pathsep.join(
        str(ROOT / folder) for folder in ("src", "tests", "tests/codegen", "benchmarks")
    )
    done = python("-c", program, PYTHONPATH=paths, XLA_FLAGS="")
    assert 256 <= int(done.stdout) < 280, done.stderr


@compiles
@pytest.mark.slow
def test_a_causal_loop_is_counted_for_its_last_program_and_totals_compare_across_unrolls():
    def causal():
        return 64 * (pl.program_id(0) + 1)

    fixed, growing, unrolled, growing_unrolled = (
        explain(moving_average(steps, unroll), shaped(256, 128)).kernels[0]
        for unroll in (1, 4)
        for steps in (lambda: 256, causal)
    )
    assert (growing.steps, growing.program, growing_unrolled.steps) == (256, (3,), 64)
    for kernel in (fixed, growing, unrolled, growing_unrolled):
        assert kernel.instructions["memory"] in range(256, 270)
    assert unrolled.instructions_per_step > 3 * fixed.instructions_per_step
    assert 0.7 < unrolled.instructions_per_thread / fixed.instructions_per_thread < 1.3


@compiles
@pytest.mark.parametrize("how", ["constraint", "shard_map"])
def test_a_mesh_that_only_the_function_names(how):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    step = jax.shard_map(jnp.sin, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    if how == "constraint":
        step = partial(lax.with_sharding_constraint, shardings=jax.NamedSharding(mesh, jax.P("d")))
    found = explain(step, VECTOR)
    assert (found.devices, found.total_bytes - found.temp_bytes) == (2, (4 + 2) * 2**20)


@compiles
@pytest.mark.parametrize("how", ["Auto", "Explicit", "set_mesh", "AbstractMesh"])
def test_sharded_arguments_count_as_one_devices_share(how):
    kind = getattr(jax.sharding.AxisType, how, jax.sharding.AxisType.Auto)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    rows = jax.NamedSharding(mesh.abstract_mesh if how == "AbstractMesh" else mesh, jax.P("a", "b"))
    x = jax.ShapeDtypeStruct((2**17, 2**17), "float32", sharding=rows)

    def step(x):
        return lax.scan(lambda x, _: (x / x.sum(), None), x, length=5)[0]

    with jax.set_mesh(mesh) if how == "set_mesh" else contextlib.nullcontext():
        found = explain(step, x)
    assert found.total_bytes - found.temp_bytes == 32 * 2**30 and found.fits
    assert found.uncounted == ["all-reduce"] and "each of 4 H100s" in repr(found)
    assert list(found.loops.trips) == [5]


@compiles
def test_cudnns_attention_is_refused_with_a_remedy():
    def attend(q):
        return jax.nn.dot_product_attention(q, q, q, implementation="cudnn")

    with pytest.raises(NotImplementedError, match='implementation="xla"'):
        explain(attend, shaped(2, 256, 4, 64, dtype="bfloat16"))


@compiles
def test_a_mosaic_kernel_for_an_absent_ampere_card_is_refused_before_llvm_can_abort():
    kernel = mosaic.mosaic_kernel(tile.PROGRAMS["fori_loop"], interpret=False)
    with pytest.raises(NotImplementedError, match="only for Hopper"):
        explain(kernel, shaped(4, 2048, 64, dtype="float16"), card="A100")


@compiles
@pytest.mark.parametrize(
    ("flag", "graphs_a_step"),
    [
        ("", 1),
        ("--xla_gpu_enable_command_buffer=", 0),
        ("--xla_gpu_enable_command_buffer=''", 0),
        ("--xla_gpu_graph_min_graph_size=20", 0),
    ],
)
def test_a_flag_that_turns_graphs_off_is_obeyed(monkeypatch, flag, graphs_a_step):
    monkeypatch.setenv("XLA_FLAGS", f"{flag} --xla_gpu_autotune_level=2")
    found = explain(partial(ceilings.scanned, 8, 1000), shaped(256), shaped(dtype="int32"))
    assert round(found.graph_launches / 1000) == graphs_a_step
