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
    name: make ${{ matrix.target }}, OpenSearch ${{ matrix.opensearch }}
    runs-on: ubuntu-latest
    timeout-minutes: 25
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test, opensearch: 3.5.0 }
          - { target: test-docker, opensearch: 3.5.0 }
          - { target: test-docker, opensearch: 2.19.1 }
    env:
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
      - run: make ${{ matrix.target }}
