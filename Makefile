# Every target first sets up what it needs, in a virtual environment. Python 3.11 or newer is enough.
#
#   make demo          compile and run an example, and check it against NumPy
#   make test          run all tests but the slow ones and those that need model weights
#   make test-models   run the tests that download real weights
#   make test-torch-models   run six published models through torch.compile
#   make test-opinfo   run PyTorch's OpInfo database through torch.compile
#   make test-onnx     run ONNX's node tests, and print the counts
#   make fuzz          look for miscompiles in 20,000 random graphs
#   make fuzz-functions   and in 5,000 random Python functions with loops
#   make lint          check style, formatting and types
#   make bench         race zyxc against its peers; downloads four small models
#   make gpu           on an NVIDIA GPU: check every kind of kernel, and race PyTorch
#
# `.ci/run` adds the slow tests and the smaller weights, and `make test ARGS="-m slow"` runs the slow ones alone.
# ARGS goes to pytest or the benchmark, as in `make bench ARGS="mlp --json mlp.json"`.

PYTHON ?= python3
VENV ?= .venv
ARGS ?=

BIN := $(VENV)/bin
TYPED := build/typed

.PHONY: demo test test-models test-torch-models test-opinfo test-onnx fuzz fuzz-functions lint bench gpu

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# Tests start hundreds of Pythons, which would each compile the source if bytecode is not written as it is imported.
test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q client compiler rules runtime server bench
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-models: $(VENV)/.installed-dev
	$(BIN)/pytest -m models $(ARGS)

test-torch-models: $(VENV)/.installed-dev
	$(BIN)/pytest -m large_models tests/client/torch tests/compiler/cuda $(ARGS)

test-opinfo: $(VENV)/.installed-dev
	$(BIN)/python tests/client/torch/opinfo_suite.py $(ARGS)

test-onnx: $(VENV)/.installed-dev
	$(BIN)/python tests/client/onnx/node_suite.py $(ARGS)

fuzz: $(VENV)/.installed-dev
	PYTHONPATH=tests:tests/support $(BIN)/python -m fuzzer $(ARGS)

fuzz-functions: $(VENV)/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m fuzzer.functions $(ARGS)

# mypy cannot follow pyproject.toml's map from folders to packages, so it reads links in the installed shape.
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TYPED) && mkdir -p $(TYPED)/zyxc
	cd $(TYPED)/zyxc && ln -s ../../../client/* $(addprefix ../../../,compiler rules runtime server) .
	MYPYPATH=$(TYPED) $(BIN)/mypy -p zyxc -p bench -p examples

bench: $(VENV)/.installed-bench
	$(BIN)/python -m bench $(ARGS)

# With SANITIZE=memcheck, or another of compute-sanitizer's tools, the checks run under it, with more time.
gpu: $(VENV)/.installed-cuda $(VENV)/.installed-torch
ifdef SANITIZE
	compute-sanitizer --tool $(SANITIZE) --target-processes all --error-exitcode 1 \
		$(BIN)/python -m bench.gpu --check-seconds 540 $(or $(ARGS),checks)
else
	$(BIN)/python -m bench.gpu $(ARGS)
endif

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("zyxc needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

# The published figures are against the PyTorch that the tests pin.
$(VENV)/.installed-bench: PINS := torch==2.13.0

# OpenVINO needs only NumPy and a package that reports its use, which an extra could not leave out.
$(VENV)/.installed-bench $(VENV)/.installed-dev: ALONE := "openvino>=2026"

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]" $(PINS)
	$(if $(ALONE),$(BIN)/pip install --quiet --no-deps $(ALONE))
	@touch $@ $(VENV)/.installed
