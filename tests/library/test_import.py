from support import python

PROBE = """
import sys, jax
before = set(sys.modules)
import loopcost
loopcost.scan, loopcost.with_scan, loopcost.tune, loopcost.race, loopcost.explain,
loopcost.results, loopcost.while_loop, loopcost.pallas.fori_loop
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""


def test_importing_loads_only_jax_and_starts_no_device():
    done = python("-c", PROBE, JAX_PLATFORMS="a platform that would fail to start")
    assert set(done.stdout.split()) - {"jax", "numpy"} == {"loopcost"}, done.stderr
