# Every target sets up what it needs in .venv. It takes only Python 3.10+, Rust and make.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PYO3_PYTHON := $(BIN)/python

.PHONY: demo test lint benchmark quality build

demo: build
	$(BIN)/muon-adamw train

test: lint build
	cargo test --workspace --release
	cargo test -p muon-adamw  # again, with overflow checks
	$(BIN)/pytest

lint: $(VENV)/test.done
	cargo fmt --all --check
	cargo clippy --workspace --release --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports

benchmark: $(VENV)/benchmark.done build
	$(BIN)/python -m benchmarks.step $(ARGS)

quality: $(VENV)/benchmark.done build
	$(BIN)/python -m benchmarks.quality $(ARGS)

build: $(VENV)/build.done
	VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --release --quiet

$(VENV)/pip.done:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

$(VENV)/%.done: pyproject.toml $(VENV)/pip.done
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
