PYTHON ?= python3
CXX ?= c++
BIN := .venv/bin
NATIVE_SOURCES := $(wildcard cc/*/*.cc cc/*/*.h cc/*/*/*.cc cc/*/*/*.h protos/*.proto) cc/Makefile setup.py

.PHONY: build demo test test-all test-native sanitized test-versions test-installs lint format bench docs wheels

build: .venv/built

demo: build
	$(BIN)/tf-ps demo

test: build
	$(BIN)/pytest -n 3 -m "not slow"

# What `test` leaves out. It needs the outside programs that .ci/run installs.
SLOW ?= slow
test-all: build build/clients test-native
	$(BIN)/pytest -n 3 -m "$(SLOW)"

test-native: sanitized
	build/address/tests/run
	TF_PS_SIMD=portable build/address/tests/run
	build/thread/tests/run

sanitized:
	@echo '#include <doctest/doctest.h>' | $(CXX) -std=c++17 -E -x c++ - >/dev/null 2>&1 || \
	  { echo "The C++ tests need doctest (Debian: apt install doctest-dev)." >&2; exit 1; }
	$(MAKE) -C cc -j2 tests OUT=../build/address SANITIZE=address,undefined
	$(MAKE) -C cc -j2 tests OUT=../build/thread SANITIZE=thread

# One wheel against every TensorFlow that is supported.
VERSIONS ?= $(foreach name,tensorflow tensorflow-cpu,$(foreach n,18 19 20 21 22,$(name)==2.$(n).*))
test-versions: build
	set -f; PYTHON=$(PYTHON) .ci/matrix $(VERSIONS)

test-installs:
	PYTHON=$(PYTHON) .ci/installs

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	find cc tests -name '*.cc' -o -name '*.h' | xargs $(BIN)/clang-format --dry-run -Werror

format: build
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	find cc tests -name '*.cc' -o -name '*.h' | xargs $(BIN)/clang-format -i

docs: build
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --config-file docs/site/mkdocs.yml

wheels:
	.ci/wheels 3.10 3.11 3.12

bench: build
	$(BIN)/python benchmarks/compare.py $(ARGS)

# Clients of `tf-ps serve`, which pin protobuf.
build/clients:
	$(PYTHON) -m venv --clear $@.new
	$@.new/bin/pip install --quiet --no-compile kserve 'tritonclient[http,grpc]'
	mv $@.new $@

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null || \
	  { echo "tf_ps needs Python 3.10 or later. Name one: make PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || \
	  { echo "tf_ps needs Python's venv module (Debian: apt install python3-venv)." >&2; exit 1; }
	@test -f "$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" || \
	  { echo "tf_ps needs Python's headers (Debian: apt install python3-dev)." >&2; exit 1; }
	@echo '#include <optional>' | $(CXX) -std=c++17 -fsyntax-only -x c++ - 2>/dev/null || \
	  { echo "tf_ps needs a C++17 compiler (Debian: apt install g++), or CXX=..." >&2; exit 1; }
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@echo "Installing TensorFlow and compiling tf_ps. The first time takes a few minutes."
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@

.venv/built: .venv/installed $(NATIVE_SOURCES)
	$(BIN)/python setup.py --quiet build_ext --inplace
	@touch $@
