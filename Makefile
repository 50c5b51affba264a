.DEFAULT_GOAL := help
PYTHON ?= python3

.PHONY: help demo test test-gpu test-install lint install-vllm lock

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-14s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

# The locks are constraints, so a CPU build of torch leaves out the CUDA packages that they also pin.
.venv/.installed: pyproject.toml locks/dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint locks/dev.txt --editable '.[dev]'
	touch $@

.venv-vllm/.installed: pyproject.toml locks/vllm.txt
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet --constraint locks/vllm.txt --editable '.[dev,vllm]'
	touch $@

demo: .venv/.installed ## Fine-tune SmolLM2-135M on a small task; needs no GPU
	rm -rf runs/demo
	.venv/bin/python examples/make_tickets.py runs/tickets.json
	.venv/bin/python launcher.py --config examples/demo.yaml

test: .venv/.installed ## Run the tests that need no GPU, Docker or download
	.venv/bin/pytest

test-gpu: .venv-vllm/.installed ## Run the engine's contract and the swaps on a GPU with real vLLM
	PATH="$(CURDIR)/.venv-vllm/bin:$$PATH" .venv-vllm/bin/pytest -m 'gpu or vllm'

test-install: .venv/.installed ## Install from a wheel and from a git URL, and train with each
	.venv/bin/pytest -m install

lint: .venv/.installed ## Run ruff and mypy
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

install-vllm: .venv-vllm/.installed ## Install sft with vLLM into .venv-vllm, for a GPU

COMPILE = .venv/bin/uv pip compile pyproject.toml --quiet --upgrade --no-annotate --python-version 3.11 \
	--custom-compile-command 'make lock'

lock: .venv/.installed ## Refresh the lock files
	$(COMPILE) --extra dev --constraint locks/dev.in --universal --output-file locks/dev.txt
	$(COMPILE) --extra dev --extra vllm --constraint locks/vllm.in --python-platform x86_64-manylinux_2_34 \
		--output-file locks/vllm.txt
