PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test install

demo: .venv/core
	$(BIN)/python -m examples.demo --seed $(or $(SEED),0)

test: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto

install: .venv/core

.venv/core: requirements.txt requirements-extras.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt -r requirements-extras.txt
	touch $@

.venv/dev: .venv/core requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
