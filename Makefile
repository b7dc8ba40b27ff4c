PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
BIN := .venv/bin
INSTALLED := .venv/.installed
# The oldest generator that we support: its stubs load under every later protobuf. See the floors in pyproject.toml.
PROTOC := .tools/grpcio-tools-1.71.2
GENERATE = PYTHONPATH=$(PROTOC) $(BIN)/python -m grpc_tools.protoc -Iproto proto/steerline/v1/steerline.proto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1)

.PHONY: run test lint proto bench install

run: $(INSTALLED)
	$(BIN)/steerline study run jealousy --quick --model $(MODEL) --out runs/jealousy-quick-$(notdir $(MODEL))

test: $(INSTALLED)
	$(BIN)/pytest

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

bench: $(INSTALLED)
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/generate.py

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.txt --editable ".[server,dev]"
	touch $@

# Only its compiled protoc is used, so it goes beside the environment, without the old protobuf that it asks for.
$(PROTOC): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ grpcio-tools==1.71.2
