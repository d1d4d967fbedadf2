PYTHON ?= python3
BIN := .venv/bin
PARALLEL := -n 2 --dist loadgroup --no-loadscope-reorder
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: run test test-cluster quick lint bench findings detector docs floors floor-pins install

# The whole job, small: GPT-2 on the bundled idioms. ARGS adds options.
run: install
	@$(BIN)/reslens run --model openai-community/gpt2 --dataset idioms $(ARGS)

test: install
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# Five hosts and a Slurm, in a closed network on this machine. It needs root, and the Debian
# packages slurm-wlm, munge and iproute2.
test-cluster: install
	$(AS_ROOT) env HOSTS=5 tests/testbed/loopback-only tests/testbed/test-slurm \
		$(BIN)/pytest tests/testbed --basetemp /run/testbed/tmp -p no:cacheprovider $(ARGS)

# The tests that need no Ray, browser or download.
quick: install
	$(BIN)/pytest $(PARALLEL) --quick $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install .venv-peers/installed .venv-polygraph/installed
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.evaluation
	$(BIN)/python -m benchmarks.replies
	$(BIN)/python -m benchmarks.polygraph
	$(BIN)/python -m benchmarks.contexts
	$(BIN)/python -m benchmarks.service
	$(BIN)/python -m benchmarks.offloading

findings: install
	$(BIN)/python -m benchmarks.findings $(ARGS)
	$(BIN)/python -m benchmarks.referee $(ARGS)

# Fits the ready detector anew, and prints its figures.
detector: install
	$(BIN)/python -m benchmarks.detector $(ARGS)

# Writes the page of options from their declarations.
docs: install
	$(BIN)/python -m docs.options_page

# The tests, with each dependency at the lowest version that pyproject.toml allows.
floors: .venv-floors/installed
	.venv-floors/bin/pytest $(PARALLEL) $(ARGS)

floor-pins:
	@sed -n '/^dependencies/,/^]/s/^ *"\([^>]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("reslens needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@

# Ray Serve 2.54 fails under protobuf 7, and does not say so in its requirements.
.venv-floors/installed: pyproject.toml .venv/installed
	$(PYTHON) -m venv --clear .venv-floors
	$(MAKE) --silent floor-pins | $(BIN)/uv pip install --quiet --python .venv-floors -r - -e '.[dev]' 'protobuf<7'
	@touch $@

# The peers have their own environment, since they need other versions than ours.
.venv-peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet -r $<
	@touch $@

.venv-polygraph/installed: benchmarks/peers/polygraph_requirements.txt
	$(PYTHON) -m venv .venv-polygraph
	.venv-polygraph/bin/pip install --quiet -r $<
	@touch $@
