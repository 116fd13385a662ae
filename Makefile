PROFILE ?= quick
# Unless you name the folder, a run there that cannot be resumed is set aside.
AFRESH := $(if $(OUT),,--afresh)
OUT ?= out/$(PROFILE)

# JAX 0.11 and newer need Python 3.12, so one is preferred, on the PATH or installed beside python3.
BESIDE := $(wildcard $(shell python3 -c 'import sys; print(sys.base_prefix)')/../3.1[2-9]*/bin/python)
MODERN := $(firstword $(shell for python in python3 python3.12 python3.13 $(BESIDE); do \
	$$python -c 'import sys; assert sys.version_info >= (3, 12)' 2>/dev/null && echo $$python; done))
PYTHON ?= $(or $(MODERN),python3)
# CUDA 13 needs driver 580 and compute capability 7.5, so a V100 gets CUDA 12 whatever its driver.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, 'NR == 1 && $$1 + 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda" : "cuda12" }')
OLDER_JAX := 0.10.2 $(if $(MODERN),0.11.2)
# What environment.yml gives. It comes from conda-forge.
NEWEST_PYTHON := 3.12.15
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))) conda)
NEWER_JAX := $(if $(MODERN),0.12.2)

# uv installs no bytecode, so without this every process would compile JAX and pandas anew.
unexport PYTHONDONTWRITEBYTECODE

UV := .venv-uv/bin/uv
TOOLS := .venv-test/bin
PYTEST := bin/pytest -n 2 --dist worksteal
# These run again under JAX's next jax.checkpoint.
MEMORY_TESTS := $(patsubst %,tests/library/test_%.py,limits scan_memory scan_promises with_scan)
PINS := constraints.txt
comma := ,

# The pins have two versions of Flax, for the newer one refuses the oldest JAX.
FLAX_FOR_0.10.2 := $(shell grep -m 1 -o '^flax==[^ ]*' $(PINS))

# $(call install,EXTRAS,JAX) makes the environment that holds the target. All is at its pinned
# version, but for JAX's own packages if a version of JAX is given.
define install
	$(UV) venv --quiet --clear --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(@D)
	$(if $2,grep -Ev '^(jax(lib|-cuda.*)?$(if $(FLAX_FOR_$2),|flax))==',cat) $(PINS) > $(@D)/$(PINS)
	$(UV) pip install --quiet --python $(@D) --constraints $(@D)/$(PINS) \
		--build-constraints $(PINS) --editable '.$(if $1,[$1])' $(2:%=jax==%) $(FLAX_FOR_$2)
	touch $@
endef

.PHONY: report test test-slow test-versions test-newest-python publish pins

report: .venv/ready
	@.venv/bin/loopcost run --profile $(PROFILE) --out "$(OUT)" $(AFRESH)

test: .venv-test/ready
	$(TOOLS)/ruff check .
	$(TOOLS)/ruff format --check .
	$(TOOLS)/mypy
	.venv-test/$(PYTEST) -m "not slow"
	$(TOOLS)/loopcost check --jobs 2 notebooks

test-slow: .venv-test/ready
	.venv-test/$(PYTEST) -m slow
	JAX_REMAT3=1 .venv-test/$(PYTEST) -m "not slow" $(MEMORY_TESTS)

# The other versions of JAX share out the cases of each test.
test-versions: $(OLDER_JAX:%=.venv-jax-%/ready) $(NEWER_JAX:%=.venv-newer-%/ready)
	.venv-jax-0.10.2/$(PYTEST) tests/library --cases 0/3
	$(if $(MODERN),.venv-jax-0.11.2/$(PYTEST) tests/library --cases 1/3)
	$(if $(MODERN),.venv-newer-$(NEWER_JAX)/$(PYTEST) tests/library --cases 2/3 -m "not codegen")
	$(if $(MODERN),,@echo "Only JAX 0.10.2 was tested: newer ones need Python 3.12.")

# The notebooks must give the same outputs on another patch release of Python.
test-newest-python: .venv-newest-python/ready
	.venv-newest-python/bin/loopcost check --jobs 2 notebooks

# On the JAX of the published run, so that the live races can be set beside it.
publish: .venv-test/ready
	cd benchmarks && ../$(TOOLS)/python -m publishing

# After a change to pyproject.toml. Other pins stay, but for those named as in UPGRADE="numpy ruff".
pins: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --all-extras --group tools --universal \
		--python-version 3.11 --no-header --no-annotate $(UPGRADE:%=--upgrade-package %) -o $(PINS)

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "loopcost needs Python 3.11 or newer")'
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet --disable-pip-version-check --constraint $(PINS) uv

.venv/ready: pyproject.toml $(PINS) | $(UV)
	$(call install,$(CUDA))

.venv-test/ready: pyproject.toml $(PINS) | $(UV)
	$(call install,test$(comma)$(if $(filter cuda12,$(CUDA)),cuda12,codegen$(CUDA:%=$(comma)%)))

.venv-jax-%/ready: pyproject.toml $(PINS) | $(UV)
	$(call install,test$(comma)codegen,$*)

# The newest JAX, which is past the last that the codegen extra allows.
.venv-newer-%/ready: pyproject.toml $(PINS) | $(UV)
	$(call install,test,$*)

.venv-conda/bin/python:
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv-conda --override-channels \
		--channel conda-forge python=$(NEWEST_PYTHON)

.venv-newest-python/ready: override PYTHON := .venv-conda/bin/python
.venv-newest-python/ready: pyproject.toml $(PINS) | .venv-conda/bin/python $(UV)
	$(call install,test$(comma)codegen)
