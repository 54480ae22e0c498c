PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo gpu-check test

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# With your own torch and pytest, since the build of torch must suit the GPU.
gpu-check:
	$(PYTHON) -m tests.gpu_check

$(READY): setup.cfg requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements-dev.txt
	touch $@
