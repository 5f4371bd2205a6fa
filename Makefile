# `make demo` and `make test` each do all the set-up that they need. It takes Rust, Python and a C compiler.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
NATIVE_SOURCES := Cargo.toml Cargo.lock pyproject.toml $(shell find crates -type f -not -path '*/tests/*')

# Cargo would rebuild the bindings whenever it found another interpreter.
export PYO3_PYTHON := $(abspath $(BIN)/python)
export VIRTUAL_ENV := $(abspath $(VENV))

.PHONY: setup demo manual test lint test-rust test-python test-engines format clean

setup: $(VENV)/.built

demo: setup
	$(BIN)/ferrion demo

# The manual as a site, in target/site.
manual: $(VENV)/.tools
	rm -rf target/manual && mkdir -p target/manual
	cp -r README.md CHANGELOG.md CONTRIBUTING.md LICENSE benchmarks docs examples target/manual
	$(BIN)/mkdocs build

test: lint manual test-rust test-python test-engines

lint: setup
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-rust: $(VENV)/.tools
	cargo test --locked --workspace --exclude ferrion-py

test-python: setup
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup

# The field cases again, in the interpreter and through both GPU lowerings, whose CUDA must also compile.
test-engines: setup
	FERRION_INTERPRET=1 $(BIN)/pytest -q tests/test_field_cases.py
	FERRION_SIMULATE=sm_80 FERRION_SIMULATE_NVRTC=1 $(BIN)/pytest -q tests/test_field_cases.py
	FERRION_SIMULATE=sm_90 FERRION_SIMULATE_NVRTC=1 $(BIN)/pytest -q tests/test_field_cases.py

format: $(VENV)/.tools
	cargo fmt --all
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

clean:
	rm -rf $(VENV) target python/ferrion/*.so

$(VENV)/.tools: requirements-dev.txt
	@command -v cargo >/dev/null || { echo "Ferrion is built with Rust: install it from https://rustup.rs" >&2; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Ferrion needs Python 3.10 or later: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements-dev.txt
	touch $@

$(VENV)/.built: $(VENV)/.tools $(NATIVE_SOURCES)
	$(BIN)/maturin develop --release --locked
	$(BIN)/python -m compileall -q python
	touch $@
