PYTHON ?= python3
STACK ?= 2026
IN_STACK = .stacks/$(STACK)/bin
TOOLS = .stacks/tools/bin

# Without cached bytecode, each import of the libraries takes three times as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test demo matrix gpu lint benchmark docs ranges sweep pairs no-harm surface stack tools

test: stack
	$(IN_STACK)/python -m pytest

demo: stack
	@$(IN_STACK)/python -m tools.demo

matrix: stack
	$(IN_STACK)/python -m tools.matrix

gpu: stack
	$(IN_STACK)/python -m pytest -m gpu

lint: tools
	$(TOOLS)/ruff check .
	$(TOOLS)/ruff format --check .
	$(TOOLS)/mypy --strict

benchmark: stack
	$(IN_STACK)/python -m tools.benchmark

docs: stack
	$(IN_STACK)/python -m tools.patch_table
	$(IN_STACK)/python -m tools.removed_table
	$(IN_STACK)/python -m tools.pairs.page

ranges: stack
	$(IN_STACK)/python -m tools.ranges

sweep: stack
	$(IN_STACK)/python -m tools.sweep

pairs: stack
	$(IN_STACK)/python -m tools.pairs --static --again

no-harm: stack
	$(IN_STACK)/python -m tools.upstream_tests

surface: stack
	$(IN_STACK)/python -m tools.surface

stack:
	@$(PYTHON) -m tools.stacks $(STACK)

tools:
	@$(PYTHON) -m tools.stacks tools
