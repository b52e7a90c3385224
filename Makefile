PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: venv run test lint docs bench

venv: $(INSTALLED)

$(INSTALLED): requirements.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt -e '.[dev,sweep]'
	touch $@

run: venv
	$(BIN)/python train.py +experiment=clip_digits

test: venv
	$(BIN)/python -m pytest

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: venv
	$(BIN)/python -m isograd.config.reference docs/configuration.md

bench: venv
	$(BIN)/pip install -r requirements.txt -e '.[bench]'
	$(BIN)/python benchmarks/softmax_loss.py
	$(BIN)/python benchmarks/shared_data.py
