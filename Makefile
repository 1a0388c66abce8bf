PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint wheel-check bench gpu-check

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py $(ARGS)

# Tiny models gain nothing from threads, so each of two cores takes its own files.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-check: $(READY)
	rm -rf dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	tests/installed.sh "$$PWD"/dist/grouptune-*.whl

bench: $(READY)
	$(BIN)/python benchmarks/compare.py $(ARGS)

gpu-check: $(READY)
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('No CUDA device was found.')"
	GROUPTUNE_TEST_DEVICE=cuda HF_HUB_OFFLINE=1 $(BIN)/pytest -q tests/test_equivalence.py tests/test_sampling.py \
		tests/test_objectives.py tests/test_training.py tests/test_vision.py tests/test_fast_paths.py
	$(BIN)/python benchmarks/gpu.py $(ARGS)
