PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
BIN := .venv/bin
INSTALLED := .venv/.installed
# The oldest generator that we support: its stubs load under every later protobuf. See the floors in pyproject.toml.
PROTOC := .tools/grpcio-tools-1.71.2
# Tests call the server with grpcurl: the one on the path, or else conda-forge's.
GRPCURL := $(or $(shell command -v grpcurl),$(CURDIR)/.tools/grpcurl/bin/grpcurl)
GENERATE = PYTHONPATH=$(PROTOC) $(BIN)/python -m grpc_tools.protoc -Iproto proto/steerline/v1/steerline.proto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1)

# Each server imports thousands of modules, which takes three times as long without their bytecode.
unexport PYTHONDONTWRITEBYTECODE

VLLM_BIN := .venv-vllm/bin
VLLM_INSTALLED := .venv-vllm/.installed
VLLM_PYTEST := $(VLLM_BIN)/pytest -o faulthandler_timeout=900
SECOND_RUNNER := VLLM_USE_V2_MODEL_RUNNER=1 TRITON_INTERPRET=1 PYTHONPATH=tests/vllm/interpreted_triton

# The benchmark's peers stay off the tests' path: vllm-lens loads itself into any vLLM that can import it.
LENS := .tools/vllm-lens-1.3.0
NNSIGHT := .tools/nnsight-0.8.1

.PHONY: run test test-ray test-slow test-vllm test-vllm-default test-vllm-second-runner test-vllm-slow
.PHONY: lint proto bench bench-gpu install

run: $(INSTALLED)
	$(BIN)/steerline study run jealousy --quick --model $(MODEL) --out runs/jealousy-quick-$(notdir $(MODEL))

test: $(INSTALLED) $(GRPCURL)
	PATH="$$PATH:$(dir $(GRPCURL))" OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadscope

test-ray: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/cli/test_on_ray.py

test-slow: $(INSTALLED)
	$(BIN)/pytest -o faulthandler_timeout=1800 -rP tests/slow/slow_*.py

test-vllm: test-vllm-default test-vllm-second-runner

test-vllm-default: $(VLLM_INSTALLED)
	$(VLLM_PYTEST) tests/vllm/test_*.py

test-vllm-second-runner: $(VLLM_INSTALLED)
	$(SECOND_RUNNER) $(VLLM_PYTEST) tests/vllm/test_plugin.py tests/vllm/test_readings.py

test-vllm-slow: $(VLLM_INSTALLED)
	$(VLLM_PYTEST) tests/vllm/slow_*.py

lint: $(INSTALLED) $(PROTOC)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	rm -rf build/stubs && mkdir -p build/stubs && $(call GENERATE,build/stubs)
	@diff -r -x __init__.py -x __pycache__ build/stubs/steerline/v1 client/steerline/v1 \
		|| { echo "The stubs are stale: run make proto"; exit 1; }

proto: $(INSTALLED) $(PROTOC)
	$(call GENERATE,client)

bench: $(INSTALLED) $(VLLM_INSTALLED) $(LENS) $(NNSIGHT)
	HF_HUB_DISABLE_TELEMETRY=1 PYTHONPATH=$(NNSIGHT) \
		$(BIN)/python benchmarks/run.py --nnsight --lens $(VLLM_BIN)/python $(LENS) $(BENCH)

bench-gpu: $(INSTALLED)
	$(BIN)/python benchmarks/random_model.py build/random-llama-8b
	$(BIN)/python benchmarks/run.py --model build/random-llama-8b --device cuda $(BENCH)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.txt --editable ".[server,ray,dev]"
	touch $@

# The list is complete, and --no-deps keeps out the packages that it says to leave out.
$(VLLM_INSTALLED): pyproject.toml requirements-vllm.txt
	$(PYTHON) -m venv .venv-vllm
	$(VLLM_BIN)/pip install --quiet --no-compile --no-deps --requirement requirements-vllm.txt --editable .
	touch $@

# Only its compiled protoc is used, so it goes beside the environment, without the old protobuf that it asks for.
$(PROTOC): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ grpcio-tools==1.71.2

$(GRPCURL):
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/grpcurl -c conda-forge grpcurl

$(LENS): | $(VLLM_INSTALLED)
	$(VLLM_BIN)/pip install --quiet --no-deps --ignore-requires-python --target $@ vllm-lens==1.3.0 zstandard==0.26.0

$(NNSIGHT): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ nnsight==0.8.1 cloudpickle==3.1.3 greenlet==3.5.6 httpcore==1.0.9 \
		httpx==0.29.0 websocket-client==1.9.2 zstandard==0.26.0
