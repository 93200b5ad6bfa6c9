# Every target sets up what it needs in .venv. It takes only Python 3.10+, Rust and make.

PYTHON ?= python3
VENV ?= .venv
FLOOR_VENV ?= .venv-floor
# If uv is installed, it takes pip's place, because it is faster. `make UV=` turns that off.
UV ?= $(shell command -v uv)

BIN := $(abspath $(VENV))/bin
export PYO3_PYTHON := $(BIN)/python
INSTALL := $(if $(UV),$(UV) pip install --python $(BIN)/python,$(BIN)/python -m pip install)
TORCH_FLOOR := $(shell sed -n 's/^dependencies = ."torch>=\([0-9.]*\)".*/\1/p' pyproject.toml)

# One worker for each core. Idle threads sleep, so that they do not hold up another worker.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile
QUICK_TESTS := $(addprefix tests/test_,adamw_step.py muon_step.py checkpoints.py nonfinite.py \
	refusals.py master_weights.py auto.py auto_as_adamw.py reports.py) \
	$(addprefix tests/routing/test_,routing_rules.py routing_overrides.py)

# $(call quietly,MESSAGE,COMMAND) shows the command's output only if it fails.
quietly = @echo "$(1)"; output=$$( ($(2)) 2>&1) || { printf '%s\n' "$$output" >&2; exit 1; }

.PHONY: demo quick test test-python test-floor lint style docs benchmark quality build

demo: build
	@$(BIN)/muon-adamw train

quick: style build
	$(PYTEST) $(QUICK_TESTS)

test: lint docs build
	cargo test --workspace --release
	cargo test -p muon-adamw  # again, with overflow checks
	$(PYTEST)

test-python: $(VENV)/test.done build
	$(PYTEST) $(ARGS)

# The Python tests on the oldest PyTorch that pyproject.toml allows.
test-floor:
	$(MAKE) test-python VENV=$(FLOOR_VENV) PINS=torch==$(TORCH_FLOOR)

lint: style
	cargo clippy --workspace --release --all-targets -- -D warnings
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports

style: $(VENV)/test.done
	cargo fmt --all --check
	$(BIN)/ruff format --check
	$(BIN)/ruff check

docs: $(VENV)/docs.done
	$(BIN)/mkdocs build --strict

benchmark: $(VENV)/benchmark.done build
	$(BIN)/python -m benchmarks.step $(ARGS)

quality: $(VENV)/benchmark.done build
	$(BIN)/python -m benchmarks.quality $(ARGS)

build: $(VENV)/build.done
	$(call quietly,Building muon-adamw. The first build downloads PyTorch and takes a few minutes.,\
	VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --release $(if $(UV),--uv))

$(VENV)/pip.done:
	$(call quietly,Creating $(VENV).,\
	$(PYTHON) -m venv $(VENV) && $(BIN)/python -m pip install "pip>=25.1")
	@touch $@

$(VENV)/%.done: pyproject.toml $(VENV)/pip.done
	$(call quietly,Installing the $* tools.,$(INSTALL) --group $* $(PINS))
	@touch $@
