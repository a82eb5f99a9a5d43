name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: make ${{ matrix.target }}, ${{ matrix.engine }} ${{ matrix.elasticsearch || matrix.opensearch }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test, engine: opensearch, opensearch: 3.5.0 }
          - { target: test-engines, engine: all, opensearch: 3.5.0 }
          - { target: test-docker, engine: opensearch, opensearch: 3.5.0 }
          - { target: test-docker, engine: opensearch, opensearch: 2.19.1 }
          - { target: test-docker, engine: opensearch-secured, opensearch: 3.5.0 }
          - { target: test-docker, engine: elasticsearch, elasticsearch: 8.19.0 }
          - { target: test-docker, engine: elasticsearch, elasticsearch: 9.2.4 }
    env:
      ENGINE: ${{ matrix.engine }}
      ELASTICSEARCH_VERSION: ${{ matrix.elasticsearch }}
      EVENRANK_ENGINE: native  # test-docker sets its own
      EVENRANK_ENGINE_VERSION: ${{ matrix.opensearch }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install promtool, which checks the alert rules
        if: matrix.target == 'test'
        run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends prometheus
      - run: make ${{ matrix.target }}
