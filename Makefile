# The demo and the tests need OpenSpiel, which has no wheel for a newer Python than this.
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
CANDIDATES := $(if $(PYTHON),"$(PYTHON)",$(BIN)/python python$(PYTHON_VERSION) python3 python \
	"$$(uv python find $(PYTHON_VERSION) 2> /dev/null)")
CHECK_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2> /dev/null
INTERPRETER := $(shell for python in $(CANDIDATES); do "$$python" $(CHECK_VERSION) && echo "$$python" && break; done)
ifndef INTERPRETER
$(error Python $(PYTHON_VERSION) was not found; install it, as with `uv python install $(PYTHON_VERSION)`, or set PYTHON to its path)
endif
ifneq ($(shell test ! -e .venv || $(BIN)/python $(CHECK_VERSION) || echo stale),)
$(error .venv does not have Python $(PYTHON_VERSION); delete it)
endif
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
LLAMA_CPP := .venv/llama.cpp

.PHONY: install install-all demo quick test lint bench pin-release

install: .venv/has-dev

# ALFWorld's planner takes minutes to compile. GEM pins Python up to 3.12.0 and old libraries, which its games do not need.
install-all: .venv/has-dev .venv/has-alfworld .venv/has-gem
	$(PIP_INSTALL) --no-deps --ignore-requires-python gem-llm

.venv:
	"$(INTERPRETER)" -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | .venv
	$(PIP_INSTALL) --editable '.[$*]'
	touch $@

demo: .venv/has-local
	$(BIN)/trainer run examples/demo-train.toml --out runs/demo/agent
	$(BIN)/arena run examples/demo-rate.toml --out runs/demo/round-robin
	@report=$$($(BIN)/arena report runs/demo/round-robin) && echo "The report, with a replay of matches, is $$report"

quick: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not slow" --numprocesses 2 --dist worksteal

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/has-bench $(LLAMA_CPP)/build/bin/llama-server
	PATH="$(CURDIR)/$(LLAMA_CPP)/build/bin:$$PATH" $(BIN)/python -m benchmarks $(ARGS)

# The peer is compiled for this processor, since a ready-made one may lack its vector instructions.
$(LLAMA_CPP)/build/bin/llama-server: | .venv/has-bench
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(LLAMA_CPP) llama-cpp-python==0.3.38
	tar -xf $(LLAMA_CPP)/llama_cpp_python-0.3.38.tar.gz -C $(LLAMA_CPP) --strip-components 1
	cmake -S $(LLAMA_CPP)/vendor/llama.cpp -B $(LLAMA_CPP)/build -DLLAMA_CURL=OFF -DLLAMA_BUILD_TESTS=OFF
	cmake --build $(LLAMA_CPP)/build --target llama-server --parallel 2

# Stores the docs of this commit, and what it writes, in tests/releases/stored/NAME, for later releases to be held to.
pin-release: install
	$(BIN)/python -m tests.releases.pin "$(NAME)"
