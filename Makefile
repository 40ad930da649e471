PYTHON ?= $(or $(shell command -v python$(shell cat .python-version)),python3)
BIN := .venv/bin
REQUIREMENTS := pyproject.toml requirements.txt $(wildcard requirements/*.txt)

# The tests of one file share its servers and packages, so each file stays on one worker.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: run docs lint test test-fast

run: .venv/installed
	$(BIN)/h3 serve

docs: .venv/installed
	$(BIN)/python -m scripts.update_docs

# uv installs without bytecode, since few modules are ever imported, so Python must cache what it compiles.
lint test test-fast: export PYTHONDONTWRITEBYTECODE =
# Without huge pages, PyTorch and the compilers spend much of their time in page faults.
test test-fast: export THP_MEM_ALLOC_ENABLE = 1
test test-fast: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Collecting beside mypy fills the bytecode cache on the second core. Otherwise each worker would compile every module.
test: .venv/installed-for-tests
	$(BIN)/pytest --collect-only >/dev/null & $(MAKE) --no-print-directory lint && wait
	$(PYTEST)

test-fast: .venv/installed-for-tests
	$(PYTEST) -m "not slow" tests/unit tests/integration

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(REQUIREMENTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

# uv downloads and unpacks the 7 GB in parallel, and so takes a third of pip's time.
.venv/installed-for-tests: $(REQUIREMENTS) | $(BIN)/python
	$(BIN)/python -m pip install uv
	$(BIN)/python -m uv pip install --system-certs --editable '.[test]'
	touch $@ .venv/installed
