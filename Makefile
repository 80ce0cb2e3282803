PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
BIN := .venv/bin
# An old protoc writes stubs that load on every current protobuf. It needs a venv of its own.
PROTOC := .venv/protoc/bin/python
STUBS ?= proto

.PHONY: install serve test gpu-check lint stubs check-stubs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

serve: install
	$(BIN)/twinserve serve $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

# Runs from a bare checkout too: without a .venv it takes PYTHON as it is, and installs nothing.
gpu-check:
	PYTHONPATH=cli:common:decode_svc:engine:kernels:prefill_svc$${PYTHONPATH:+:$$PYTHONPATH} \
		$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu.check $(ONLY) $(if $(TOY),--toy)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(PROTOC):
	$(PYTHON) -m venv .venv/protoc
	$(PROTOC) -m pip install -q grpcio-tools==1.62.3 'setuptools<81'

stubs: $(PROTOC)
	$(PROTOC) -m grpc_tools.protoc -Iproto --python_out=$(STUBS) --pyi_out=$(STUBS) \
		--grpc_python_out=$(STUBS) proto/twinserve/v1/*.proto

check-stubs:
	fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(MAKE) stubs STUBS=$$fresh && \
		diff -x '*.proto' -x '__*' $$fresh/twinserve/v1 proto/twinserve/v1
