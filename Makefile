PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo '[cuda]')
# The tests compile and emulate the CUDA kernels, which needs Linux but no GPU.
LINUX := $(filter Linux,$(shell uname -s))
COMMA := ,

MODELS := HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2
TEST_MODELS := cross-encoder/ms-marco-MiniLM-L6-v2 HuggingFaceTB/SmolVLM-256M-Instruct

.PHONY: install models serve test test-quick test-gpu bench bench-gpu gpu-kit lint typecheck links

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable '.$(EXTRA)'
	touch $@

# A CUDA build of torch brings its own Triton and CUDA; any other gets the tested ones.
.venv/installed-dev: .venv/installed
	$(if $(LINUX),$(BIN)/pip show -q triton 2>/dev/null || \
		$(PIP) 'triton==3.6.*' 'cuda-toolkit[nvrtc$(COMMA)cudart]==13.0.*' 'cuda-bindings==13.0.*')
	$(PIP) --editable '.[dev$(if $(LINUX),$(COMMA)cuda)]'
	touch $@

models: install
	$(BIN)/python -c 'import sys; from prefixserve.workers.models.checkpoint import Checkpoint; \
		[Checkpoint.open(name) for name in sys.argv[1:]]' $(MODELS) $(TEST_MODELS)

serve: install
	exec $(BIN)/prefixserve serve --config configs/app.yaml

# Ray's tests have deadlines, so they get the cores to themselves. ARGS picks tests instead.
PYTEST := HF_HUB_OFFLINE=1 $(BIN)/pytest
PARALLEL := OMP_NUM_THREADS=1 $(PYTEST) --numprocesses auto --maxprocesses 4 --dist loadfile
SLOWEST := --durations 15
test: .venv/installed-dev models
	$(if $(ARGS),$(PYTEST) $(ARGS),$(PARALLEL) $(SLOWEST) -m 'not ray' && $(PYTEST) $(SLOWEST) -m ray)

# No Ray, real weights or CUDA.
QUICK := $(addprefix tests/,router/routing router/frontend workers/engine workers/common/protocol) \
	$(addprefix tests/,workers/test_equality.py deploy/test_config.py deploy/llm/test_generating.py)
test-quick: .venv/installed-dev
	$(PARALLEL) $(QUICK) $(ARGS)

# docs/performance.md says how to get LLAMA, GGUF and SPEC_BENCH.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BENCH := $(BIN)/python tests/bench
bench: .venv/installed-dev
	$(if $(and $(LLAMA),$(GGUF),$(SPEC_BENCH)),,$(error set LLAMA, GGUF and SPEC_BENCH))
	$(BENCH)/cpu/against_transformers.py --model $(MODEL)
	$(BENCH)/cpu/peers.py $(MODEL) --llama $(LLAMA) --gguf $(GGUF)
	$(BENCH)/cpu/peers_http.py $(MODEL) $(SPEC_BENCH) --llama $(LLAMA) --gguf $(GGUF)
	$(BENCH)/cpu/precision.py $(SPEC_BENCH) --model $(MODEL)
	$(BENCH)/engine/speculation.py $(SPEC_BENCH) --model $(MODEL)
	$(BENCH)/engine/speculation.py $(SPEC_BENCH) --model HuggingFaceTB/SmolLM2-1.7B-Instruct \
		--draft-model HuggingFaceTB/SmolLM2-135M-Instruct --count 7 --rounds 1
	$(BENCH)/serving/http_overhead.py $(SPEC_BENCH)
	$(BENCH)/engine/scheduling.py
	$(BENCH)/engine/overlap.py

# These two install nothing, and need no Ray and no download. BIN picks the environment.
test-gpu:
	PREFIXSERVE_TEST_GPU=1 HF_HUB_OFFLINE=1 $(BIN)/pytest $$($(BIN)/python tests/gpu_kit/plan.py) $(ARGS)

bench-gpu:
	HF_HUB_OFFLINE=1 $(BIN)/python tests/bench/gpu/steps.py $(ARGS)
	$(if $(ARGS),,HF_HUB_OFFLINE=1 $(BIN)/python tests/bench/gpu/features.py)

# For a GPU machine with no network.
gpu-kit: .venv/installed-dev
	$(BIN)/python tests/gpu_kit/pack.py $(ARGS)

lint: .venv/installed-dev links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd .typecheck && ../$(BIN)/lint-imports ../pyproject.toml --no-cache
	$(MAKE) typecheck

typecheck: links
	$(BIN)/mypy -p prefixserve

# The checkers cannot follow the package's mapping onto the root folder, so they read links.
links:
	@mkdir -p .typecheck/prefixserve
	@for part in __init__.py configs deploy kernels router workers; do \
		[ -e .typecheck/prefixserve/$$part ] || ln -s ../../$$part .typecheck/prefixserve/$$part; done
