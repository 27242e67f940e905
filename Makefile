# uv finds the Python of .python-version. Where it is not on PATH, it is installed into .uv.
UV ?= $(or $(shell command -v uv),$(CURDIR)/.uv/bin/uv)
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python \
	--constraints constraints.txt --editable
PORT ?= 7860

.PHONY: run test test-client install lint lock

run: .venv/installed-run
	$(BIN)/lungserve demo --local --port $(PORT)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The client alone, on the newest Python. Only the ml-dtypes that tritonclient pins has no wheel.
test-client: | $(UV)
	$(UV) venv --quiet --clear --python 3.15 .venv-client
	$(UV) pip install --quiet --python .venv-client/bin/python --only-binary :all: --no-binary ml-dtypes \
		--editable '.[serve]' cryptography hypothesis pydicom-data pytest pytest-xdist
	.venv-client/bin/pytest --numprocesses 2 --dist loadfile tests/client

install: .venv/installed-all

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lock: | $(UV)
	$(UV) pip compile pyproject.toml --quiet --all-extras --upgrade --no-annotate --no-header \
		--python-platform x86_64-manylinux_2_35 --python-version 3.14 --output-file constraints.txt

$(CURDIR)/.uv/bin/uv:
	@echo "Installing uv into .uv."
	python3 -m venv .uv
	.uv/bin/python -m pip install --quiet --constraint constraints.txt uv

.venv/created: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	@touch $@

.venv/installed-run: pyproject.toml constraints.txt .venv/created
	@echo "Installing the server and the demo into .venv."
	$(INSTALL) '.[serve,demo]'
	@touch $@

.venv/installed-all: pyproject.toml constraints.txt .venv/created
	@echo "Installing everything, TensorFlow included, into .venv."
	$(INSTALL) '.[serve,gateway,demo,deploy,export,loadtest,benchmark,dev]'
	@touch $@ .venv/installed-run
