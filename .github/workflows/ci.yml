name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

env:
  # Optional: an index of torch's CPU builds, which saves several GB.
  TORCH_INDEX: ${{ vars.TORCH_INDEX }}

jobs:
  test:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The test cluster needs root and network namespaces, and Debian's Slurm.
    container:
      image: python:3.11-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - run: make lint
      - run: make demo
      - run: make test
      - run: make dist

  versions:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test-oldest, python: "3.10" }
          - { target: test-middle, python: "3.11" }
          # Whatever releases of Lightning and torch are the newest that week.
          - { target: test-newest, python: "3.14" }
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - run: make ${{ matrix.target }}
