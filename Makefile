BIN := .venv/bin
PYTHON := $(BIN)/python$(shell cat .python-version)
OWN_UV := $(shell uv --version >/dev/null 2>&1 || echo .uv/bin/uv)
UV := $(or $(OWN_UV),uv)
# Without bytecode, importing PyTorch can take 20 s.
INSTALL := $(UV) pip install --python .venv --compile-bytecode

.PHONY: install loaders demo test lint

install: .venv/installed

# FFCV's own requirements would put a second OpenCV on top of the headless one.
loaders: .venv/installed-dev
	$(INSTALL) -e '.[dali]' assertpy fastargs psutil pytorch-pfn-extras terminaltables
	$(INSTALL) --no-deps ffcv

demo: .venv/installed
	$(BIN)/rsfast demo

# A process for each core, up to four. With more threads in each, they would spin waiting for each other.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/docs-tables --check

# From outside the checkout, where pyenv does not insist on the Python of .python-version.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

# uv finds or downloads the Python of .python-version, and replaces an environment that has another.
$(PYTHON): | $(OWN_UV)
	$(UV) venv --clear .venv

.venv/installed: pyproject.toml .python-version | $(OWN_UV) $(PYTHON)
	$(INSTALL) -e .
	touch $@

.venv/installed-dev: pyproject.toml .python-version | $(OWN_UV) $(PYTHON)
	$(INSTALL) -e '.[dev]'
	touch $@ .venv/installed
