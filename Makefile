# Every target first sets up what it needs in .venv. ARGS goes to the command, as in: make serve ARGS="-m model.gguf"
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
PIP := $(PIP_INSTALL) -c constraints.txt
INSTALL := $(PIP) -e
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadgroup
# A CUDA extra takes gigabytes, so it is installed only beside a GPU that can use it: sm_75 or newer.
# Drivers from 525 on run CUDA 12, and those from 580 on CUDA 13.
CUDA := $(shell nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null \
	| awk -F, '$$1 + 0 >= 7.5 && $$2 + 0 >= 525 {print ($$2 + 0 < 580 ? "cuda12" : "cuda"); exit}')
# Many containers set it, and then each of a server's processes compiles every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve doctor bench test test-slow test-arm lint gpu-check agent-check

# The vision extra has torch, so it waits until a model needs it.
serve: .venv/.installed$(if $(CUDA),-$(CUDA))
	$(if $(ARGS),@! $(BIN)/python -m warmslot.flags.lacks_vision $(ARGS) || $(INSTALL) '.[vision]')
	@exec $(BIN)/warmslot serve $(ARGS)

doctor: .venv/.installed-$(or $(CUDA),cuda)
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

gpu-check: .venv/.installed-$(or $(CUDA),cuda)
	$(PIP) pytest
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
	@rm -f .venv/.installed-cuda12
	@touch $@ .venv/.installed

.venv/.installed-cuda12: pyproject.toml constraints.txt constraints-cuda12.txt | $(BIN)/pip
	cut -d= -f1 constraints-cuda12.txt | grep -vwFf - constraints.txt | cat - constraints-cuda12.txt > .venv/constraints.txt
	$(BIN)/python -m pip uninstall -qy nvidia-nvvm  # CUDA 13's compiler would be found first
	$(PIP_INSTALL) -c .venv/constraints.txt -e '.[cuda12]'
	@rm -f .venv/.installed-cuda .venv/.installed-dev
	@touch $@ .venv/.installed

# The tests read the real chat templates that trl ships, and none of its code.
.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]' --no-compile
	$(PIP) --no-compile --no-deps trl
	@rm -f .venv/.installed-cuda12
	@touch $@ .venv/.installed .venv/.installed-cuda
