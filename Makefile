PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
DEVICE ?= cuda
BIN := .venv/bin
INSTALLED := .venv/.installed
# The oldest generator that we support: its stubs load under every later protobuf. See the floors in pyproject.toml.
PROTOC := .tools/grpcio-tools-1.71.2
# Tests call the server with grpcurl: the one on the path, or else conda-forge's.
GRPCURL := $(or $(shell command -v grpcurl),$(CURDIR)/.tools/grpcurl/bin/grpcurl)
# The last release's API, whose callers must keep working. Renew it at each release with make proto-released.
RELEASED_PROTO := proto/released.binpb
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
TRANSFORMER_LENS := .tools/transformer-lens-4.5.0
LM_EVAL := .tools/lm-eval-0.4.13
INSPECT := .tools/inspect-ai-0.3.299
LITELLM := .tools/litellm-1.115.1
# What an install beside vLLM gets.
OLDEST_NICEGUI := .tools/nicegui-3.19.0
TORCHVISION := .tools/torchvision-0.28.0
LLAMA_CPP := .tools/llama.cpp
RELEASE := .tools/release-098b7c4

.PHONY: run test test-browser test-ray test-install test-slow test-vllm test-vllm-default test-vllm-second-runner test-vllm-slow
.PHONY: test-triton lint proto proto-released bench bench-http bench-hybrid bench-vllm
.PHONY: bench-steering bench-gpu bench-gpu-step gpu-check install install-all

run: $(INSTALLED)
	@echo "First, a study that is large enough for verdicts. Some of them are no: docs/results.md explains them."
	$(BIN)/steerline study run review --model $(MODEL) --out runs/review-$(notdir $(MODEL))
	@echo
	@echo "Next, a short study of jealousy. Its task takes a larger model than the default, such as SmolLM3-3B."
	$(BIN)/steerline study run jealousy --quick --model $(MODEL) --out runs/jealousy-quick-$(notdir $(MODEL))

test: $(INSTALLED) $(GRPCURL)
	PATH="$$PATH:$(dir $(GRPCURL))" OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadscope

test-browser: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/play/browser/test_*.py

test-ray: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/cli/test_on_ray.py

test-install: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -o faulthandler_timeout=900 tests/project/test_install.py

test-slow: $(INSTALLED) $(LM_EVAL) $(INSPECT) $(LITELLM) $(LLAMA_CPP) $(TRANSFORMER_LENS) $(OLDEST_NICEGUI)
	$(BIN)/pytest -o faulthandler_timeout=1800 -rP tests/slow/slow_*.py
	PYTHONPATH=$(CURDIR)/$(OLDEST_NICEGUI) $(MAKE) test-browser

test-vllm: test-vllm-default test-vllm-second-runner

test-vllm-default: $(VLLM_INSTALLED)
	$(VLLM_PYTEST) tests/vllm/test_*.py

test-vllm-second-runner: $(VLLM_INSTALLED)
	$(SECOND_RUNNER) $(VLLM_PYTEST) tests/vllm/test_plugin.py tests/vllm/test_readings.py tests/vllm/test_trial.py

# PyTorch for a CPU comes without Triton, and vLLM's environment has it.
test-triton: $(VLLM_INSTALLED)
	OMP_NUM_THREADS=1 $(VLLM_PYTEST) tests/gpu/test_*.py

test-vllm-slow: $(VLLM_INSTALLED) $(TORCHVISION)
	$(VLLM_PYTEST) tests/vllm/slow_*.py
	PYTHONPATH=$(CURDIR)/$(TORCHVISION) $(VLLM_PYTEST) tests/vllm/with_torchvision.py

lint: $(INSTALLED) $(PROTOC)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BIN)/buf breaking proto --against $(RELEASED_PROTO)
	rm -rf build/stubs && mkdir -p build/stubs && $(call GENERATE,build/stubs)
	@diff -r -x __init__.py -x __pycache__ build/stubs/steerline/v1 client/steerline/v1 \
		|| { echo "The stubs are stale: run make proto"; exit 1; }

proto: $(INSTALLED) $(PROTOC)
	$(call GENERATE,client)

proto-released: $(INSTALLED)
	$(BIN)/buf build proto --exclude-source-info --output $(RELEASED_PROTO)

bench: $(INSTALLED) $(VLLM_INSTALLED) $(LENS) $(NNSIGHT) $(TRANSFORMER_LENS) $(LLAMA_CPP) $(RELEASE)
	HF_HUB_DISABLE_TELEMETRY=1 PYTHONPATH=$(NNSIGHT) $(BIN)/python benchmarks/run.py \
		--release $(RELEASE) --nnsight --vllm $(VLLM_BIN)/python --lens $(LENS) \
		--transformer-lens $(TRANSFORMER_LENS) --llama-cpp $(LLAMA_CPP)/bin $(BENCH)

bench-gpu-step: $(INSTALLED) $(RELEASE)
	$(BIN)/python benchmarks/gpu_step.py --release $(RELEASE)

bench-http: $(INSTALLED) $(LM_EVAL)
	HF_HUB_DISABLE_TELEMETRY=1 HF_DATASETS_OFFLINE=1 PYTHONPATH=$(LM_EVAL) $(BIN)/python benchmarks/http_api.py $(BENCH)

bench-hybrid: $(INSTALLED)
	$(BIN)/python benchmarks/hybrid.py $(BENCH)

bench-vllm: $(VLLM_INSTALLED)
	$(VLLM_BIN)/python benchmarks/vllm_start.py
	$(VLLM_BIN)/python benchmarks/vllm_overhead.py steering --eager
	$(VLLM_BIN)/python benchmarks/vllm_overhead.py steering

bench-steering: IN_DTYPE = $(if $(DTYPE),--dtype $(DTYPE))
bench-steering: $(INSTALLED)
	HF_HUB_DISABLE_TELEMETRY=1 PYTHONPATH=benchmarks $(BIN)/python -m steering.run $(IN_DTYPE) $(BENCH)
	HF_HUB_DISABLE_TELEMETRY=1 PYTHONPATH=benchmarks $(BIN)/python -m steering.speed $(IN_DTYPE)
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python benchmarks/training.py $(IN_DTYPE)

bench-gpu: $(INSTALLED)
	$(BIN)/python benchmarks/run.py --model random-llama-8b --device cuda --scale 16 $(BENCH)

gpu-check: $(INSTALLED)
	$(BIN)/python benchmarks/gpu_check.py --device $(DEVICE)

install: $(INSTALLED)

install-all: $(INSTALLED) $(VLLM_INSTALLED) $(GRPCURL) $(PROTOC)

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

$(LLAMA_CPP):
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ -c conda-forge 'llama.cpp=9222=cpu*'

$(RELEASE):
	mkdir -p $@ && git archive $(subst .tools/release-,,$@) data client server analysis | tar -x -C $@

$(LENS): | $(VLLM_INSTALLED)
	$(VLLM_BIN)/pip install --quiet --no-deps --ignore-requires-python --target $@ vllm-lens==1.3.0 zstandard==0.26.0

# Its compiled operators are for a CUDA build of torch. vLLM only imports it, which works once they are not registered.
$(TORCHVISION): | $(VLLM_INSTALLED)
	$(VLLM_BIN)/pip install --quiet --no-deps --target $@ torchvision==0.28.0
	truncate --size 0 $@/torchvision/_meta_registrations.py

$(OLDEST_NICEGUI): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ nicegui==3.19.0 fastapi==0.136.3

$(NNSIGHT): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ nnsight==0.8.1 cloudpickle==3.1.3 greenlet==3.5.6 httpcore==1.0.9 \
		httpx==0.29.0 websocket-client==1.9.2 zstandard==0.26.0

$(TRANSFORMER_LENS): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ transformer-lens==4.5.0 transformers==5.23.0 beartype==0.23.1 \
		datasets==5.2.0 dill==0.4.1 einops==0.8.2 fancy-einsum==0.0.3 httpcore==1.0.9 httpx==0.29.0 jaxtyping==0.3.11 \
		multiprocess==0.70.19 typeguard==4.7.0 wadler-lindig==0.1.8 xxhash==4.1.0

$(LM_EVAL): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ lm_eval==0.4.13 absl-py==2.5.1 aiohappyeyeballs==2.7.1 \
		aiohttp==3.14.5 aiosignal==1.4.0 chardet==6.0.0.post1 colorama==0.4.6 DataProperty==0.37.0 defusedxml==0.7.1 \
		dominate==3.1.0 evaluate==0.4.6 frozenlist==1.8.0 Logbook==1.10.1 lxml==6.2.1 mbstrdecoder==1.1.5 \
		more-itertools==11.2.1 msgfy==0.2.1 multidict==7.3.0 nltk==3.10.4 pathvalidate==3.3.1 portalocker==4.5.0 \
		propcache==0.5.4 pytablewriter==0.38.0 pytz==2026.6 rouge_score==0.1.2 sacrebleu==2.6.0 six==1.17.0 \
		sqlitedict==2.1.0 tabledata==0.0.26 tabulate==0.10.0 tenacity==9.2.1 tiktoken==0.14.0 typepy==0.3.1 \
		word2number==1.1 yarl==1.25.1

$(INSPECT): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ inspect_ai==0.3.299 agent-client-protocol==1.2.0 \
		aiobotocore==3.11.0 aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aioitertools==0.13.0 aiosignal==1.4.0 \
		beautifulsoup4==4.15.0 boto3==1.44.23 botocore==1.44.23 debugpy==1.8.23 docstring_parser==0.18.0 \
		fastapi==0.170.4 frozenlist==1.8.0 fsspec==2026.6.0 httpcore==1.0.9 httpx==0.29.0 ijson==3.6.0 jmespath==1.1.0 \
		jsonlines==4.0.0 jsonpatch==1.49 jsonpath-ng==1.18.0 jsonpointer==3.13 jsonref==1.1.0 linkify-it-py==2.2.3 \
		mdit-py-plugins==0.8.0 mmh3==5.3.2 multidict==7.3.0 nest-asyncio2==1.7.4 opentelemetry-api==1.46.2 \
		pathlib_abc==0.5.2 platformdirs==4.16.0 propcache==0.5.4 python-dateutil==2.9.0.post0 python-dotenv==1.2.5 \
		s3fs==2026.6.0 s3transfer==0.19.5 semver==3.2.2 shortuuid==1.0.13 six==1.17.0 soupsieve==4.1.6 tenacity==9.2.1 \
		textual==8.2.8 tiktoken==0.14.0 universal_pathlib==0.3.11 yarl==1.25.1 zipfile-zstd==0.0.4 zipp==4.1.2 \
		zstandard==0.26.0

$(LITELLM): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ litellm==1.115.1 aiohappyeyeballs==2.7.1 aiohttp==3.14.5 \
		aiosignal==1.4.0 boto3==1.45.11 botocore==1.45.11 cachetools==7.3.6 fastuuid==0.14.0 frozenlist==1.8.0 \
		h2==4.4.1 hpack==4.2.0 httpcore==1.0.9 httpx==0.29.0 hyperframe==6.2.1 importlib_metadata==8.9.0 \
		jmespath==1.1.0 multidict==7.3.0 propcache==0.5.4 pydantic-settings==2.16.4 python-dotenv==1.2.5 \
		s3transfer==0.19.5 tiktoken==0.14.0 yarl==1.25.1 zipp==4.1.2
