"""The kernels and schedules, run on a card."""

import random

import flags
import jax
import pytest

from loopcost.measure import machine, program
from loopcost.measure.agreement import AgreesWithFirst
from loopcost.measure.attempts import Attempts
from loopcost.measure.variant import Variant
from loopcost.study.experiments import _stopping, attention, ceilings, early_stop, tile
from loopcost.study.parameters import Parameters
from loopcost.study.plan import EFFORTS, Plan
from loopcost.study.running.execution import Execution
from loopcost.workloads import backends, transformer
from loopcost.workloads.catalogue import EQUINOX_WHILE, strategy

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_the_card():
    with jax.default_device(jax.devices("gpu")[0]), jax.default_matmul_precision("default"):
        yield


@pytest.fixture
def triton():
    if float(jax.devices("gpu")[0].compute_capability) < 8:
        pytest.skip("this card has no Triton back end, which needs compute capability 8.0")
    if not backends.HAS_TRITON:
        pytest.skip("this JAX has no Triton back end")


def records(work, *params, **named):
    plan = Plan.on(Parameters("smoke"), machine.describe())
    executing = Execution(EFFORTS["smoke"], random.Random(0), Attempts())
    return executing.records(work(plan, *params, **named))


def failures(work, *params, **named):
    return {r.variant: r.detail for r in records(work, *params, **named) if r.status != "ok"}


def test_triton_kernels(triton):
    variants = [*tile.CONTROLS[:-1], *tile.unrolled([3], 32)]
    assert not failures(tile.work, "controls", 2048, 8, "Triton", "float16", variants)


def test_the_last_tile_of_two_billion_elements(triton):
    assert not failures(tile.work, "length", 65536, 512, "Triton", "float16", [tile.COPY])


def test_mosaic_kernels():
    if float(jax.devices("gpu")[0].compute_capability) < 8 or jax.__version_info__ < (0, 11):
        pytest.skip("needs JAX 0.11, and compute capability 8.0")
    assert not failures(tile.work, "mosaic", 2048, 8, "Mosaic GPU", "float16", tile.MAIN_CONTROLS)


def test_flash_attention(triton):
    assert not failures(attention.work, 1024, 4, "float16", [1, 3])


@pytest.mark.parametrize(
    "variant",
    [
        Variant("Equinox"),
        Variant("loopcost nested", unroll=2),
        Variant("loopcost binomial"),
        Variant("loopcost.scan", hoist=True),
    ],
    ids=str,
)
def test_gradients_in_bfloat16(variant):
    loop = transformer.gradient(transformer.Shape(7, 128, 64, 4, "bfloat16"))
    agrees = AgreesWithFirst("bfloat16")
    for scan in (jax.lax.scan, strategy(variant)):
        built = program.build(loop.make_step(scan), loop.args)
        assert agrees(built.call()[0], built)["error"] < 0.09


def test_a_loop_that_stops_early():
    variants = [EQUINOX_WHILE, *_stopping.ours([4])]
    assert not failures(early_stop.work, variants, loop="fixed point", n=200, share=0.5)


def test_the_loops_that_measure_the_cards_constants():
    variants = [Variant(loop, kernels=8) for loop in ceilings.LOOPS]
    assert not failures(ceilings.work, "steps", 20, variants=variants)


def test_whether_a_loop_is_in_a_graph_is_recorded():
    (record,) = records(flags.work, "", ["scalar_map"])
    assert record.samples_s and record.facts["captured"] is False
