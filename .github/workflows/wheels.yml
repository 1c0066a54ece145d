# Builds and tests the wheels, and keeps them as artifacts. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths:
      - .ci/check_wheel.py
      - .github/workflows/wheels.yml
      - "**/CMakeLists.txt"
      - MANIFEST.in
      - pyproject.toml
      - setup.py
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v5
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  # cibuildwheel tests each wheel on the newest torch.
  wheel:
    runs-on: ${{ matrix.arch == 'aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: [cp310, cp311, cp312, cp313, cp314]
        arch: [x86_64, aarch64]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run cibuildwheel==4.4.0 --only ${{ matrix.python }}-manylinux_${{ matrix.arch }}
      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ matrix.python }}-${{ matrix.arch }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  # The artifact as a user gets it, outside the container that built it.
  oldest-torch:
    needs: wheel
    runs-on: ${{ matrix.arch == 'aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        arch: [x86_64, aarch64]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10"
      - uses: actions/download-artifact@v6
        with:
          name: wheel-cp310-${{ matrix.arch }}
          path: wheelhouse
      - run: |
          python -m venv .venv
          .venv/bin/pip install --no-cache-dir torch==2.11.0 wheelhouse/*.whl
          .venv/bin/python .ci/check_wheel.py --cuda
