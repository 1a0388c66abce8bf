PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.compiled
CPU := src/grouptune/backends/cpu
# Tiny models gain nothing from threads, so each of two cores takes its own files.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile

.PHONY: demo test test-slow test-lowest lint docs wheel-check bench race gpu-check

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@ $(READY)

# Installing compiles the kernels. This does it again after a change to them.
$(READY): $(wildcard $(CPU)/kernels/*) $(CPU)/build.py | $(INSTALLED)
	$(BIN)/python $(CPU)/build.py
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py $(ARGS)

test: $(READY)
	$(PYTEST) -m "not slow"

# Needs qemu-user and gcc-aarch64-linux-gnu, for the NEON kernels.
test-slow: $(READY)
	$(PYTEST) -m slow

# A second environment, with each dependency at the lower bound that pyproject.toml declares.
test-lowest: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python tests/lowest_versions.py .venv/lowest -q --numprocesses 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build

wheel-check: $(READY)
	rm -rf dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	tests/installed.sh "$$PWD"/dist/grouptune-*.whl

bench: $(READY)
	$(BIN)/python benchmarks/compare.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python benchmarks/decoding.py)

race: $(READY)
	$(BIN)/python benchmarks/time_to_score.py $(ARGS)

gpu-check: $(READY)
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)
