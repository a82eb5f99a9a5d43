PYTHON ?= python3
ENGINE ?= opensearch
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Its own project, volumes and ports, so that a stack you already run is left alone.
COMPOSE := CLUSTER_PORT=29200 PROXY_PORT=29280 \
	docker compose --file docker/compose.yaml --project-name evenrank-test --profile $(ENGINE)

.PHONY: install demo test test-engines lint bench test-docker

install: .venv/.everything

demo: .venv/.core
	@$(BIN)/evenrank demo $(ARGS)

# Each worker starts an engine of its own, so there are only two.
test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --ignore tests/engines $(ARGS)

# Elasticsearch, OpenSearch's plugins and the Java clients. They come through `mvn`.
test-engines: install
	$(BIN)/python -m tests.engines $(ENGINES) -- $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

test-docker: install
	trap '$(COMPOSE) down --volumes' EXIT; trap 'exit 130' INT TERM; \
	$(COMPOSE) up --build --wait || { $(COMPOSE) logs; exit 1; }; \
	EVENRANK_ENGINE=docker EVENRANK_TEST_URL=http://127.0.0.1:29200 \
	EVENRANK_TEST_PROXY_URL=http://127.0.0.1:29280 $(BIN)/pytest $(ARGS)

# Its last step makes pip, so an interrupted attempt is redone.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'evenrank needs Python 3.11 or newer: make $(MAKECMDGOALS) PYTHON=python3.11' >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/pip
	@echo 'Installing evenrank into .venv' >&2
	@$(INSTALL) .
	@touch $@

.venv/.everything: pyproject.toml constraints.txt | $(BIN)/pip
	@echo 'Installing evenrank and its extras into .venv' >&2
	@$(INSTALL) '.[aws,dask,notebooks,dev]'
	@touch $@ .venv/.core
