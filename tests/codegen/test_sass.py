"""The instruction counter, on code whose counts are known."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl

from loopcost import explain
from loopcost.codegen import roofline, sass
from loopcost.codegen.cards import CARDS, card_of
from loopcost.workloads.backends import triton_params


def listing(*lines):
    return "\n".join(line if line.endswith(":") else f"  /*0000*/ {line} ;" for line in lines)


def test_nested_loops_count_as_executed():
    code = listing(
        "MOV R0, RZ",
        ".L_outer:",
        "MOV R1, 0x5",
        ".L_inner:",
        "HADD2 R4, R4, R5",
        "IADD3 R1, R1, -0x1, RZ",
        "ISETP.NE.AND P0, PT, R1, RZ, PT",
        "@P0 BRA `(.L_inner)",
        "FADD R6, R6, R7",
        "IADD3 R0, R0, 0x2, RZ",
        "ISETP.GE.AND P1, PT, R0, 0x6, PT",
        "@!P1 BRA `(.L_outer)",
        "EXIT",
        "HADD2 R4, R4, R5",
    )
    counts = sass.count(code)
    assert (counts["half"], counts["float"], counts["total"]) == (15, 3, 1 + 3 * (5 + 5 * 4) + 1)


@pytest.mark.parametrize(
    ("halves", "start"),
    [("0, 0", 0), ("0, 1.1920928955078125e-07", 2), ("5.9604644775390625e-08, 0", 65536)],
)
def test_a_counter_set_through_the_half_precision_unit(halves, start):
    code = listing(
        f"HFMA2.MMA R0, -RZ, RZ, {halves}",
        ".L_a:",
        "FADD R6, R6, R7",
        "IADD3 R0, R0, 0x1, RZ",
        f"ISETP.GE.AND P0, PT, R0, {start + 5:#x}, PT",
        "@!P0 BRA `(.L_a)",
        "EXIT",
    )
    counts = sass.count(code)
    assert (counts["float"], counts["half"]) == (5, 0)


def test_a_loop_on_data_is_refused_rather_than_guessed():
    code = listing(
        ".L_a:", "LDG.E R1, [R2.64]", "ISETP.NE.AND P0, PT, R1, RZ, PT", "@P0 BRA `(.L_a)", "EXIT"
    )
    with pytest.raises(ValueError, match="depend on data"):
        sass.count(code)


@pytest.mark.codegen
@pytest.mark.parametrize(
    ("card", "steps", "dtype", "kind", "each_step"),
    [
        ("RTX A6000", 1000, "float32", "float", 8),
        ("A100", 7, "float32", "float", 8),
        ("H100", 1003, "float16", "half", 4),
        ("H200", 512, "float32", "float", 8),
    ],
)
def test_a_compiled_loop_of_known_work(card, steps, dtype, kind, each_step):
    def kernel(x_ref, y_ref):
        """128 threads share 1,024 elements, and each step adds to every one."""
        x = x_ref[...]
        y_ref[...] = lax.fori_loop(0, steps, lambda _, y: y + x, y_ref[...])

    x = jax.ShapeDtypeStruct((1024,), dtype)
    call = pl.pallas_call(kernel, x, compiler_params=triton_params(False, num_warps=4))
    (built,) = explain(lambda x: call(x).sum(), x, card=card).kernels
    assert sass.count(built.sass)[kind] == steps * each_step
    assert built.steps == steps and built.instructions_per_step > each_step
    assert built.registers > 0 and built.spill_bytes == 0 and ".target sm_" in built.ptx


@pytest.mark.codegen
@pytest.mark.parametrize(("addend", "on_the_second_pipe"), [(lambda x: x, 0.5), (jnp.max, 0)])
def test_adds_of_one_scalar_all_take_one_float16_pipe(addend, on_the_second_pipe):
    def kernel(x_ref, y_ref):
        x = addend(x_ref[...])
        y_ref[...] = lax.fori_loop(0, 1024, lambda _, y: y + x, y_ref[...])

    x = jax.ShapeDtypeStruct((8192,), "float16")
    call = pl.pallas_call(kernel, x, compiler_params=triton_params(False, num_warps=4))
    (built,) = explain(call, x, card="H100").kernels
    adds = [(line.opcode, n) for line, n in sass.executions(built.sass) if line.kind == "half"]
    share = sum(n for opcode, n in adds if "MMA" in opcode) / sum(n for _, n in adds)
    assert share == pytest.approx(on_the_second_pipe, abs=0.02)


def test_the_roofline_by_hand():
    counts = {"half": 900, "float": 0, "conversion": 0, "total": 900}
    limits = roofline.pallas_seconds_by_unit(
        CARDS["RTX A6000"], counts, programs=84, bytes_moved=768
    )
    # A program on each multiprocessor: four warps, two of which issue in a cycle at 1.8 GHz.
    assert limits["half arithmetic"] == pytest.approx(900 * 2 / 1.8e9)
    assert limits["memory"] == pytest.approx(1e-9)


@pytest.mark.parametrize(
    ("device", "card"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA H100 PCIe", None),
        ("NVIDIA A10", None),
        ("Tesla T4", "T4"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA L40", None),
    ],
)
def test_only_a_known_card_is_scored(device, card):
    assert card_of(device) == CARDS.get(card)
