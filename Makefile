# Each target works alone on a fresh clone. CC=clang and WERROR=1 reach the kernels; ARGS reaches the command.
PYTHON ?= python3
BIN := .venv/bin
VENV := .venv/installed
JOBS := $(shell getconf _NPROCESSORS_ONLN)
# The tests start the command hundreds of times, and each start would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# The pinned llama.cpp: the first use builds it, which takes up to half an hour on two cores.
LLAMA_OR_PIN = llama=$(if $(LLAMA),'$(LLAMA)',$$($(BIN)/python -m parity.reference.install))

.PHONY: llamacpp-parity-full test kernels ggml-backend asm lint bench catch-rate ggml-catch-rate architectures install reference fixtures dumps add-dumps layouts verify-dumps docs atlas clean

llamacpp-parity-full: kernels
	$(BIN)/parity replay $(if $(REQUIRE),--require $(REQUIRE))
	$(BIN)/parity replay fixtures/experts-trace.gguf --model fixtures/experts.gguf --isa all $(if $(REQUIRE),--require $(REQUIRE))
	$(BIN)/parity check $(if $(REQUIRE),--require $(REQUIRE)) $(ARGS)

# No test uses these two plugins, and their hooks would run for each of thousands.
test: kernels
	$(BIN)/pytest -n auto -p no:logging -p no:anyio $(if $(REQUIRE),--parity-require $(REQUIRE)) $(ARGS)

$(VENV): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@

kernels: $(VENV)
	@MAKEFLAGS= $(MAKE) --no-print-directory -C kernels_c -j$(JOBS)

ggml-backend: $(VENV)
	@$(BIN)/python -m parity.reference.ggml_backend $(if $(LLAMA_SOURCE),--source '$(LLAMA_SOURCE)')

asm: kernels
	$(BIN)/python ci/check_asm.py build

lint: $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[lint]'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: kernels
	$(BIN)/parity bench $(if $(LLAMA),--llama '$(LLAMA)') $(ARGS)

catch-rate: $(VENV)
	$(BIN)/python -m tests.mutants.catch_rate $(ARGS)

ggml-catch-rate: $(VENV)
	$(BIN)/python -m bench.ggml_mutants $(ARGS)

# ARGS may be a pattern of the architectures' names.
architectures: $(VENV)
	$(LLAMA_OR_PIN) && $(BIN)/python -m tests.ggml_backend.every_architecture "$$llama" $(ARGS)

# The path in the variable $1, as the Makefile in kernels_c must be given it.
from_here = $(if $($1),$1='$(subst ','\'',$(if $(filter /% ~%,$(firstword $($1))),,$(CURDIR)/)$($1))')

install:
	$(MAKE) -C kernels_c install $(call from_here,PREFIX) $(call from_here,DESTDIR)

reference: $(VENV)
	@$(BIN)/python -m parity.reference.install $(ARGS)

fixtures: $(VENV)
	$(LLAMA_OR_PIN) && $(BIN)/python -m parity.fixtures_maker --llama "$$llama" -o fixtures \
	    && $(BIN)/python -m tests.trace.experts_fixture "$$llama" fixtures

# The pin's SVE builds abort on one case, so `parity dump` exits 1 after it has written the rest.
DESPITE_CRASHES = || test $$? = 1

# Keeps the old dump until the end, to show which ops the new one changes.
dumps: $(VENV)
	mkdir -p build && cp fixtures/dumps.gguf build/previous-dumps.gguf
	$(LLAMA_OR_PIN) && { $(BIN)/parity dump --llama "$$llama" -o fixtures/dumps.gguf $(DESPITE_CRASHES); }
	rm -rf build/previous-dumps.gguf.d && { test ! -d fixtures/dumps.gguf.d || mv fixtures/dumps.gguf.d build/previous-dumps.gguf.d; }
	-$(BIN)/parity diff build/previous-dumps.gguf fixtures/dumps.gguf

add-dumps: $(VENV)
	$(LLAMA_OR_PIN) && $(BIN)/python -m parity.fixtures_maker.dumps "$$llama"

layouts: $(VENV)
	$(LLAMA_OR_PIN) && $(BIN)/python -m parity.jobs.check.record_layouts "$$llama" $(ARGS)

# A part of the dump may lack some builds. Those are added to a copy, so that diff finds every output on both sides.
verify-dumps: $(VENV)
	mkdir -p build && rm -f build/dumps.gguf build/extended-dumps.gguf
	$(LLAMA_OR_PIN) && { $(BIN)/parity dump --llama "$$llama" --extend fixtures/dumps.gguf -o build/extended-dumps.gguf $(DESPITE_CRASHES); }
	$(LLAMA_OR_PIN) && { $(BIN)/parity dump --llama "$$llama" -o build/dumps.gguf $(DESPITE_CRASHES); }
	$(BIN)/parity diff build/extended-dumps.gguf build/dumps.gguf

docs: $(VENV)
	$(BIN)/python -m parity.docs_maker

atlas: $(VENV)
	$(BIN)/python -m parity.docs_maker atlas

clean:
	rm -rf build dist
