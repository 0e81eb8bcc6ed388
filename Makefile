PYTHON ?= python3
BIN := .venv/bin
FRAMEWORKS := $(patsubst examples/frameworks/requirements-%.txt,.venvs/%/installed,$(wildcard examples/frameworks/requirements-*.txt))
HEAVY_FRAMEWORKS := $(patsubst examples/frameworks/%.py,.venvs/%/installed,$(shell grep -l '/// script' examples/frameworks/with_*.py))

# Without bytecode, every process that the tests start would compile its libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-frameworks lint bench

demo: .venv/installed
	$(BIN)/aes run --replay
	@echo
	@echo "The known failures are the small model's mistakes, accepted with reasons: $(BIN)/aes baseline show"
	@echo 'Try next. Make one of these edits, run make demo again, and then undo it:'
	@echo '  In examples/sales/prompt.py, change "get 10% off" to "get 15% off".'
	@echo '    The model never saw that prompt, so every case is stale.'
	@echo '  In examples/sales/agent.py, change "team_size < 5" to "team_size <= 5".'
	@echo '    A team of five loses its demo, so a case fails.'
	@echo 'See the last run in a browser: $(BIN)/aes report --open'

test: .venv/installed-dev
	$(BIN)/pytest -q -n auto -m "not slow and not frameworks"

# Frameworks, Node, a browser, Dask and installs. A test whose program is missing skips, and says so.
test-slow: .venv/installed-dev $(FRAMEWORKS)
	! command -v npm >/dev/null || npm install --prefix examples/node --no-package-lock --no-audit --no-fund
	! command -v npm >/dev/null || npm install --prefix tests/report --no-package-lock --no-audit --no-fund
	$(BIN)/pytest -q -n auto -rs -m slow

# Too heavy for CI. These frameworks have addresses of their own, so they get a network of loopback alone.
test-frameworks: .venv/installed-dev $(HEAVY_FRAMEWORKS)
	unshare -rn sh -c 'ip link set lo up && $(BIN)/pytest -q -rs -m frameworks tests/frameworks'

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict aes
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/uv venv -q --allow-existing --python $(BIN)/python .venvs/bench
	$(BIN)/uv pip install -q --compile-bytecode --python .venvs/bench/bin/python -e . -r benchmarks/requirements.txt
	.venvs/bench/bin/python -m benchmarks.speed
	.venvs/bench/bin/python -m benchmarks.commands
	.venvs/bench/bin/python -m benchmarks.files_per_case
	.venvs/bench/bin/python -m benchmarks.loops
	.venvs/bench/bin/python -m benchmarks.tokens
	.venvs/bench/bin/python -m benchmarks.history
	.venvs/bench/bin/python -m benchmarks.conversations
	.venvs/bench/bin/python -m benchmarks.gate
	.venvs/bench/bin/python -m benchmarks.compare
	.venvs/bench/bin/python -m benchmarks.blame 1000 7
	.venvs/bench/bin/python -m benchmarks.report

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

.venvs/%/installed: examples/frameworks/requirements-%.txt pyproject.toml | .venv/installed-dev
	$(BIN)/uv venv -q --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --compile-bytecode --python $(@D)/bin/python -e . -r $<
	touch $@

.venvs/with_%/installed: examples/frameworks/with_%.py pyproject.toml | .venv/installed-dev
	$(BIN)/uv venv -q --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --compile-bytecode --python $(@D)/bin/python -r pyproject.toml -r $<
	touch $@
