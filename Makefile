# Every target installs what it needs into $(VENV). Only Python 3.11+ and make are assumed.
PYTHON ?= python3
VENV ?= .venv
MPI ?= mpich
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal
KERNELS := setup.py $(shell find src -name '*.[ch]')
export PATH := $(BIN):$(PATH)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test sweeps soak lint docs bench peers clean

# The tests against GEMSEO are skipped where its environments are absent.
export SLABIO_GEMSEO_PYTHON ?= $(wildcard $(CURDIR)/.venv-gemseo/bin/python)
export SLABIO_GEMSEO7_PYTHON ?= $(wildcard $(CURDIR)/.venv-gemseo7/bin/python)

demo: $(VENV)/.demo
	$(BIN)/mpiexec -n 2 $(BIN)/python examples/demo.py $(if $(FILE),"$(FILE)")

test: $(VENV)/.test
	$(PYTEST) -m "not sweep" $(ARGS)

sweeps: $(VENV)/.test
	$(PYTEST) -m sweep $(ARGS)

soak: $(VENV)/.test
	SLABIO_SOAK=1 $(BIN)/python -m pytest -q --timeout 7200 $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# The rows of a peer that `make peers` installs are skipped where it is absent.
bench: export SLABIO_PHDF5_PYTHON ?= $(CURDIR)/.venv-phdf5/bin/python
bench: export SLABIO_HEAT_PYTHON ?= $(wildcard $(CURDIR)/.venv-heat/bin/python)
bench: export SLABIO_PYTHON312 ?= $(wildcard $(CURDIR)/.venv-3.12/bin/python)
bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# The peers that need an environment of their own. This takes micromamba, and several GB for Heat.
peers: .venv-phdf5/bin/python .venv-gemseo/.ready .venv-gemseo7/.ready .venv-heat/.ready
	$(MAKE) .venv-3.12/.bench PYTHON=$(CURDIR)/.venv-phdf5/bin/python VENV=.venv-3.12 MPI=openmpi

# Python 3.11 gets Heat 1.8, and newer ones 1.9. This PyTorch suits both, and compiling it would
# take longer than Heat's tests.
.venv-heat/.ready: pyproject.toml $(KERNELS)
	$(PYTHON) -m venv .venv-heat
	.venv-heat/bin/python -m pip install --quiet --no-compile --editable '.[mpich,heat]' \
		'torch<2.11.1' hypothesis pytest pytest-timeout
	touch $@

.venv-phdf5/bin/python:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-phdf5 --channel conda-forge \
		python=3.12 mpi4py 'h5py=*=mpi_mpich*' 'netcdf4=*=mpi_mpich*' 'adios2=*=mpi_mpich*'

.venv-gemseo/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-gemseo
	.venv-gemseo/bin/python -m pip install --quiet gemseo==6.3.3 --editable .
	touch $@

.venv-gemseo7/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-gemseo7
	.venv-gemseo7/bin/python -m pip install --quiet --no-compile gemseo==7.0.0rc0 --editable .
	touch $@

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	touch $@

$(VENV)/.demo: $(VENV)/.pip pyproject.toml $(KERNELS)
	$(INSTALL) --editable '.[$(MPI),plot]'
	touch $@

$(VENV)/.test: $(VENV)/.demo
	$(INSTALL) --editable '.[$(MPI),plot,remote,sparse,xarray]' --group test --group lint
	touch $@

$(VENV)/.docs: $(VENV)/.pip pyproject.toml
	$(INSTALL) --group docs
	touch $@

$(VENV)/.bench: $(VENV)/.test
	$(INSTALL) --group bench
	touch $@

clean:
	rm -rf build dist out .venv .venv-*
