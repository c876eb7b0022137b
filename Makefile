PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install demo test test-slow test-gpu benchmark-gpu lint docs release-record

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(BIN)/tunegate:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .

demo: $(BIN)/tunegate
	$(BIN)/tunegate run tickets
	$(BIN)/tunegate run support

test: install
	$(PYTEST)

test-slow: install
	$(PYTEST) -m slow

# These two install nothing, since a machine with a GPU often has its own torch and no network. They run from the
# checkout, in the environment of `make install` if there is one, and need neither Prefect nor MLflow.
GPU_PYTHON = HF_HUB_OFFLINE=1 PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" \
	$(shell test -x $(BIN)/python && echo $(BIN)/python || echo $(PYTHON))

test-gpu:
	$(GPU_PYTHON) -m pytest -m gpu tests/gpu

benchmark-gpu:
	$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU.")'
	$(GPU_PYTHON) benchmarks/speed.py --trainers tunegate trl --scale 4 --micro-batch 8 32 --steps 5
	$(GPU_PYTHON) benchmarks/attention.py

docs: install
	$(BIN)/python -m tunegate.config.reference

release-record: install
	PYTHONPATH=tests $(BIN)/python tests/releases/record.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
