# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# What `make test` installs beside the package, and passes to pytest.
EXTRAS ?= grpc,html,prometheus,dask
GROUPS ?= test workloads lint
TESTS ?= -n 4
MARKS ?= not (slow or soak or component)
# Tests do not need an optimized build, which takes three times as long to compile.
TEST_CFLAGS ?= -O0 -fwrapv -DNDEBUG
# What `make dist` builds wheels for: versions, which uv finds or fetches, or paths of interpreters.
WHEELS ?= 3.10 3.11 3.12 3.13 3.14 3.14t 3.15

BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
# The hot path is compiled in place, so a change to it must install again.
BUILT := pyproject.toml setup.py $(shell find instrument -name '*.[ch]') $(foreach types,$(shell find instrument -name '*.pxd'),$(types) $(types:.pxd=.py))

.PHONY: demo test test-all test-gpu lint bench bench-all dist clean

demo: $(VENV)/.package
	$(BIN)/instrument run examples/index_stdlib.py

test: $(VENV)/.tests
	$(BIN)/python -m pytest -m "$(MARKS)" $(TESTS)

test-all: MARKS =
test-all: test

test-gpu: $(VENV)/.package
	$(BIN)/python -m tests.gpu.hardware -o gpu.json

lint: $(VENV)/.engines
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The second of these replaces the tests' build with an optimized one.
bench: $(VENV)/.bench $(VENV)/.package
	$(BIN)/python benchmarks/speed.py

bench-all: bench
	for name in scaling accuracy sampler stacks states glance remedies next_request gate hangs views reading memory limits dask_overhead parsl_overhead; do $(BIN)/python benchmarks/$$name.py || exit; done

dist: $(BIN)/uv
	$(INSTALL) --group dist
	.ci/dist.sh $(BIN) dist $(WHEELS)

clean:
	rm -rf $(VENV) build dist *.egg-info $(shell find instrument -name '*.so')

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

$(VENV)/.package: $(BUILT) | $(BIN)/uv
	$(INSTALL) --reinstall-package instrument-sdk --editable .
	touch $@

$(VENV)/.tests: $(BUILT) | $(BIN)/uv
	$(if $(TEST_CFLAGS),CFLAGS="$(TEST_CFLAGS)") \
	    $(INSTALL) --reinstall-package instrument-sdk --editable ".[$(EXTRAS)]" $(addprefix --group ,$(GROUPS))
	rm -f $(VENV)/.package
	touch $@

# Their tests take minutes, so `make test-all` runs them only once these are there.
$(VENV)/.engines: $(VENV)/.tests
	$(INSTALL) --requirements pyproject.toml --extra ray --extra parsl --group engines
	touch $@

$(VENV)/.bench: $(VENV)/.engines
	$(INSTALL) --group bench
	touch $@
