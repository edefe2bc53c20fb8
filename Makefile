PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

# Python compiles a module when it is first imported, which is quicker than pip's compiling of every one.
unexport PYTHONDONTWRITEBYTECODE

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
	$(BIN)/pip install -q --no-compile -r requirements.txt -r requirements-extras.txt
	touch $@

.venv/dev: .venv/core requirements-dev.txt
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt
	touch $@
