PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-nodes test-faults test-gpu lint install

demo: install
	$(BIN)/memeray run --recipe demo

test: install
	$(BIN)/pytest

# These start several Ray nodes, so they run cut off from the network. That needs Linux and root.
test-nodes test-faults: test-%: install
	unshare --net --mount sh -c 'ip link set lo up && $(BIN)/pytest -m $* tests/cluster'

test-gpu: install
	$(BIN)/pytest -m gpu tests/gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
