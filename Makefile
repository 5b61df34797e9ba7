PYTHON ?= python3
PREFIX ?= /opt/bayplan
BIN := .venv/bin
DROP_INS := /run/systemd/system/bayplan.service.d

.PHONY: test test-all test-crio test-forky lint fast demo bench faults install dist deb proto schema

test: lint
	$(BIN)/pytest -m 'not extended'

test-all: lint
	$(BIN)/pytest

# The default node's tests on another flavour. ARGS='-k resize' chooses among them.
test-crio test-forky: test-%: .venv/ready
	BAYPLAN_NODE_FLAVOUR=$* $(BIN)/pytest tests/node $(ARGS)

fast: lint
	$(BIN)/pytest -m 'not node and not extended'

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: .venv/ready
	$(BIN)/python -m testnode.demo

# What is measured is an installation like a node's. ARGS='shared --running 250' runs one row.
bench: .venv/ready
	test -x build/bench/bin/pip || $(call venv,build/bench)
	build/bench/bin/pip install --quiet .
	$(BIN)/python -m bench.nri --bayplan build/bench/bin/bayplan $(ARGS)

faults: .venv/ready
	FAULTS=$(or $(FAULTS),100) $(BIN)/pytest -q tests/faults tests/harm

# The agent gets an environment of its own, so the system's Python packages cannot break it.
install:
	test -x $(PREFIX)/bin/pip || $(call venv,$(PREFIX))
	@set -e; if $(agent_runs_from_prefix); then $(pause_agent); fi; \
		$(PREFIX)/bin/pip install --quiet .
	$(PREFIX)/bin/bayplan install

# ARCH=arm64 or ARCH=amd64 builds for another architecture than this machine's.
dist deb: .venv/ready
	rm -rf dist
	$(BIN)/python -m build --outdir dist
	$(BIN)/python -m packages dist/*.whl dist $(if $(ARCH),--architecture $(ARCH)) $(if $(filter deb,$@),--format deb)

proto: .venv/ready
	rm -rf agent/gen && mkdir -p agent/gen/rpc && touch agent/gen/__init__.py
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=agent/gen --pyi_out=agent/gen nri.proto
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto \
		--python_betterproto2_out=agent/gen/rpc \
		--python_betterproto2_opt=client_generation=async,server_generation=async \
		$(filter-out nri.proto,$(notdir $(wildcard proto/*.proto)))

schema: .venv/ready
	$(BIN)/python deploy/values_schema.py >deploy/chart/values.schema.json

.venv/ready: pyproject.toml
	test -x $(BIN)/pip || $(call venv,.venv)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# Debian and Ubuntu ship Python without the module that puts pip in a new environment.
venv = { $(PYTHON) -c 'import ensurepip' 2>/dev/null || { apt-get update && apt-get install -y python3-venv; }; \
	$(PYTHON) -m venv $(1); }

agent_runs_from_prefix = systemctl show -p ExecStart bayplan.service 2>/dev/null \
	| grep -qF 'path=$(abspath $(PREFIX))/bin/'

# The agent imports some modules late, so none may run while pip replaces them. Its sockets stay open, and a
# start waits for a lock that the calling shell holds until it ends, however it ends.
pause_agent = echo "Pausing the agent while pip runs."; mkdir -p $(DROP_INS); \
	(umask 077; touch $(DROP_INS)/pause.lock); exec 9<$(DROP_INS)/pause.lock; flock 9; \
	trap 'rm -f $(DROP_INS)/pause.conf; systemctl daemon-reload' EXIT; \
	printf '[Service]\nExecStartPre=flock --shared $(DROP_INS)/pause.lock true\n' >$(DROP_INS)/pause.conf; \
	systemctl daemon-reload; \
	systemctl stop bayplan.service
