# Every target first sets up what it needs in .venv. ARGS goes to the command, as in: make serve ARGS="-m model.gguf"
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt
INSTALL := $(PIP) -e
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadgroup
# The cuda extra takes gigabytes, so it is installed only beside a GPU that can use it: sm_80 or newer.
GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^([89]|[1-9][0-9])\.')
# Many containers set it, and then each of a server's processes compiles every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve doctor bench test test-slow test-arm lint gpu-check agent-check

# The vision extra has torch, so it waits until a model needs it.
serve: .venv/.installed$(if $(GPU),-cuda)
	$(if $(ARGS),@! $(BIN)/python -m warmslot.flags.lacks_vision $(ARGS) || $(INSTALL) '.[vision]')
	@exec $(BIN)/warmslot serve $(ARGS)

doctor: .venv/.installed-cuda
	@exec $(BIN)/warmslot doctor $(ARGS)

bench: .venv/.installed
	@exec $(BIN)/warmslot bench $(ARGS)

test: .venv/.installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow $(ARGS)

# The files are named so that the other targets do not collect them.
test-arm: .venv/.installed-dev
	$(BIN)/python -m pytest tests/arm -o 'python_files=check_*.py' $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

gpu-check: .venv/.installed-dev
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

agent-check: .venv/.installed-dev
	$(BIN)/python -m tests.agents $(ARGS)

# pip comes last into a new environment, so an interrupted setup is done again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "Warmslot needs Python 3.11 or newer, and $(PYTHON) is not. Name one, as in: make PYTHON=python3.12 $(MAKECMDGOALS)" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/.installed-cuda: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[cuda]'
	@touch $@ .venv/.installed

# The tests read the real chat templates that trl ships, and none of its code.
.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]' --no-compile
	$(PIP) --no-compile --no-deps trl
	@touch $@ .venv/.installed .venv/.installed-cuda
