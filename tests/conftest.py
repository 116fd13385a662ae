import gc
import importlib.util
import os
import shutil
from itertools import groupby

import pytest

HAS_DRIVER = shutil.which("nvidia-smi") is not None
if not HAS_DRIVER:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # Tests spend their time compiling, and LLVM's optimizations change no count that they check.
    # Nor does splitting a module gain anything, where other tests keep the cores busy.
    QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", QUICK)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax  # noqa: E402
from support import missing  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
# Tests that are not marked `gpu` state facts about the CPU back end, whatever else is present.
jax.config.update("jax_default_device", "cpu")

# Tracing makes many small objects that stay in JAX's caches, and each full collection visits all.
gc.set_threshold(100_000, 50, 100)

# A GPU host needs only pytest for `tests/gpu`.
if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cases", metavar="I/N", help="of each test's cases, run every Nth from I")


def pytest_collection_modifyitems(config, items):
    """The other versions of JAX share a test's cases among them.

    Each runs at least one, unless the test is slow. So a slow test of one case runs on one of them.
    """
    if not (share := config.getoption("--cases")):
        return
    start, step = map(int, share.split("/"))
    tests = [list(cases) for _, cases in groupby(items, lambda item: item.nodeid.partition("[")[0])]

    def share_of(cases):
        is_slow = cases[0].get_closest_marker("slow")
        return cases[start if is_slow else start % len(cases) :: step]

    items[:] = [item for cases in tests for item in share_of(cases)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not any(d.platform == "gpu" for d in jax.devices()):
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("codegen") and not importlib.util.find_spec("jax_plugins"):
        missing("needs the CUDA compiler: install the codegen extra, on Linux")
