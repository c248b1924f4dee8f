# Each target sets up what it needs. ARGS goes to the program that it runs: make test ARGS="-k actors"
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
ENGINES_VENV ?= .venv-engines
BIN := $(VENV)/bin
# Tests spend half their time waiting, so four workers keep two cores busy. A selection runs in one process.
WORKERS ?= $(if $(ARGS),0,4)

.PHONY: help setup demo test test-engines simulate lint format bench check-install constraints

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

setup: $(VENV)/.dev ## Install Shoal and the development tools

demo: $(VENV)/.demo ## Watch two teams share this machine, each running a model search
	@$(BIN)/python -m examples.two_teams $(ARGS)

# Compiled first, as pip compiles what it installs: otherwise PYTHONDONTWRITEBYTECODE slows every process that starts.
test: $(VENV)/.dev ## Run the tests (ARGS="-k name" for some, WORKERS=8 for more at once)
	$(BIN)/python -m compileall -q -x /test_ src benchmarks examples tests
	$(BIN)/python -m pytest --disable-plugin-autoload -p timeout -p xdist \
		-n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-engines: $(ENGINES_VENV)/.engines ## Test pools on real Slurm, Kubernetes and Ray (as root, on Debian)
	$(ENGINES_VENV)/bin/python -m compileall -q src
	PATH="$(abspath $(ENGINES_VENV))/bin:$$PATH" \
	tests/engines/isolated $(ENGINES_VENV)/bin/python -m pytest tests/engines $(ARGS)

simulate: $(VENV)/.dev ## Run 10,000 seeds of the simulation of faults (ARGS="--replay SEED")
	$(BIN)/python -m tests.guarantees.simulation $(ARGS)

lint: $(VENV)/.dev ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: $(VENV)/.dev ## Format the code and sort its imports
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

bench: $(BENCH_VENV)/.bench ## Compare Shoal with Ray, Dask and multiprocessing (ARGS=--help)
	$(BENCH_VENV)/bin/python -m compileall -q src
	$(BENCH_VENV)/bin/python -m benchmarks.compare $(ARGS)

check-install: $(VENV)/.dev ## Install the wheel and the last commit elsewhere, and run work on each
	bash .ci/check-install $(BIN)/python

constraints: ## Pin the newest versions of everything in constraints.txt
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(PYTHON) -m venv "$$scratch"; \
	"$$scratch/bin/python" -m pip install --quiet -e '.[dev,demo,plot,bench,ray]'; \
	{ head -n 1 constraints.txt; "$$scratch/bin/python" -m pip freeze --exclude-editable; } > "$$scratch/pins"; \
	cp "$$scratch/pins" constraints.txt

# $(call install,EXTRAS) installs Shoal into the virtual environment that holds the target, which is a stamp file.
define install
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Shoal needs Python 3.11 or later: set PYTHON.")'
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$(1)]'
	@touch $@
endef
comma := ,

$(VENV)/.demo: pyproject.toml constraints.txt
	$(call install,demo)

$(VENV)/.dev: pyproject.toml constraints.txt
	$(call install,dev$(comma)demo$(comma)plot)

$(BENCH_VENV)/.bench: pyproject.toml constraints.txt
	$(call install,bench)

$(ENGINES_VENV)/.engines: pyproject.toml constraints.txt tests/engines/install
	tests/engines/install $(ENGINES_VENV)
	@touch $@
