PYTHON ?= python3.14
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint reference benchmark lock

demo: $(VENV)/installed
	$(BIN)/cuvee demo

test: $(VENV)/installed
	$(BIN)/pytest -n 2 $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/installed
	$(BIN)/python docs/generate_reference.py

benchmark: $(VENV)/competitors-installed
	$(BIN)/python -m benchmarks $(ARGS)

# Needs uv. Existing pins stay unless ARGS="--upgrade".
lock:
	uv pip compile --quiet --universal --all-extras --python-version 3.14 --no-annotate \
		--custom-compile-command "make lock" --output-file requirements.lock $(ARGS) pyproject.toml

$(VENV)/installed: pyproject.toml requirements.lock
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement requirements.lock --editable '.[dev]'
	touch $@

# Some competitor libraries need a C compiler. The benchmarks skip, and report, any that fails to install.
$(VENV)/competitors-installed: benchmarks/requirements.txt $(VENV)/installed
	for package in $$(grep -v '^#' $<); do $(BIN)/pip install --quiet --disable-pip-version-check "$$package" || true; done
	touch $@
