"""What `full` would run on a GPU compiles for an H100, at the sizes that it would use."""

import jax
import jax.numpy as jnp
import pytest
from support import python

from loopcost import explain
from loopcost.study import plan
from loopcost.study.experiments import _stacks, _transformers, ceilings
from loopcost.study.experiments import tile as tile_experiment
from loopcost.study.experiments import transformer as transformer_experiment
from loopcost.study.parameters import Parameters
from loopcost.workloads import attention, tile, tile_answer
from loopcost.workloads.catalogue import LAX_SCAN, PYTHON, step_of, strategy, unrolled
from loopcost.workloads.shapes import TRANSFORMER_SIZES, Shape

pytestmark = pytest.mark.codegen
X = jax.ShapeDtypeStruct((512, 65536, 64), "float16")
MAIN = [*tile_experiment.MAIN_CONTROLS, *tile_experiment.unrolled([3], 1024)]


@pytest.mark.parametrize(
    ("backend", "variant"),
    [("Triton", v) for v in dict.fromkeys([*tile_experiment.CONTROLS[:-1], *MAIN])]
    + [("Mosaic GPU", v) for v in MAIN],
    ids=str,
)
@pytest.mark.slow
def test_tile_kernels(backend, variant):
    if backend == "Mosaic GPU" and jax.__version_info__ < (0, 11):
        pytest.skip("needs JAX 0.11")
    # Only the code of a Python loop grows with T.
    x = jax.ShapeDtypeStruct((512, 512, 64), "float16") if "Python" in variant.family else X
    kernel = tile_experiment.KERNELS[backend](tile.program(variant), interpret=False)
    assert explain(kernel, x).kernels[0].instructions["memory"] >= 16


def test_the_input_the_check_and_the_protocol_fit_on_the_card():
    size, kernel = X.size * 2, tile.triton_kernel(tile.PROGRAMS["fori_loop"], False)
    assert (
        explain(tile.thread_protocol(kernel, X.shape, "float16"), jax.random.key(0)).temp_bytes
        < 8 * size
    )
    assert explain(lambda x: x + tile.normal_input(X.shape, "float16"), X).temp_bytes < 2 * size
    assert explain(tile_answer._summaries, X, X, True, 8192).temp_bytes < size


@pytest.mark.slow
def test_flash_attention_uses_tensor_cores():
    qkv = [jax.ShapeDtypeStruct((16, 16384, attention.HEAD), "float16")] * 3
    (code,) = explain(attention.flash_attention(2, interpret=False), *qkv).kernels
    assert code.instructions["matrix"] >= 16384 // attention.BLOCK


@pytest.mark.parametrize(
    ("card", "layers", "least"), [("H100", 1, 0.5), ("T4", 1, 0.3), ("T4", 7, 0.3)]
)
@pytest.mark.slow
def test_the_deepest_point_fits(card, layers, least):
    """A T4's batch rounds down to one, which leaves more of it empty."""
    on_card = plan.Plan.for_card(Parameters("full", layers=layers), card)
    params = max((p.params for p in transformer_experiment.points(on_card)), key=lambda p: p["n"])
    loop = _transformers.training(Shape(**{k: params[k] for k in TRANSFORMER_SIZES if k in params}))
    found = explain(step_of(loop, params["variants"][0]), *loop.args, card=card)
    assert least < found.total_bytes / on_card.device_bytes < 0.9


@pytest.mark.parametrize("copies", [ceilings.copies_in_a_loop, ceilings.copies_written_out])
def test_the_copy_moves_the_bytes_that_it_is_credited_with(copies):
    size = 4 << 20
    found = explain(copies, jax.ShapeDtypeStruct((size // 4,), "float32"))
    assert found.bytes_moved == pytest.approx(2 * size * ceilings.COPIES, rel=0.001)
    assert (found.launches_in_graphs == found.launches) == (copies is ceilings.copies_written_out)


CAPTURED = """
import jax, jax.numpy as jnp
from loopcost.codegen import cards, compiler, thunks
for step in (jnp.sin, lambda x: jnp.fft.fft(x).real):
    with compiler.tracing_for(cards.CARDS["H100"]) as card:
        loop = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, x: step(x), x))
        lowered = loop.lower(jax.ShapeDtypeStruct((256,), "float32", sharding=card))
        print(thunks.loops_outside_graphs(lowered) == 0)
"""


@pytest.mark.parametrize(("flag", "captured"), [("+WHILE", "True False"), ("", "False False")])
def test_a_loop_that_no_graph_holds_is_found(flag, captured):
    flags = f"--xla_gpu_graph_min_graph_size=1 --xla_gpu_enable_command_buffer={flag}"
    done = python("-c", CAPTURED, XLA_FLAGS=flags)
    assert done.stdout.split() == captured.split(), done.stderr


def test_restacking_is_counted_for_a_scan_of_scans_alone():
    shape = Shape(n=5, width=256, length=1024, batch=8, layers=7)
    residual_bytes = 4 * shape.n * shape.layers * shape.batch * shape.length * shape.width

    def facts(outer):
        def loss(h):
            def step(h, _):
                return jax.lax.scan(lambda h, _: (jnp.sin(h), None), h, length=shape.layers)

            return strategy(outer)(step, h, length=shape.n)[0].sum()

        h = jax.ShapeDtypeStruct((shape.batch, shape.length, shape.width), "float32")
        return _stacks.facts(explain(jax.grad(loss), h).hlo, shape)

    # It is filled with zeros, and then copied in and out, each a read and a write.
    assert facts(LAX_SCAN)["bytes_restacked"] == pytest.approx(5 * residual_bytes, rel=0.001)
    assert facts(PYTHON) == {"bytes_restacked": 0, "excerpt": ""}
    assert "f32[5,7,8,1024,256] concatenate" in facts(unrolled(LAX_SCAN, 2))["excerpt"]
