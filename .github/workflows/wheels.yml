# Builds what a release uploads, and runs each artifact on the system that it is for.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # PyTorch has no wheels for Intel Macs.
        include:
          - { name: linux-x86_64, runner: ubuntu-24.04, command: build }
          - { name: linux-aarch64, runner: ubuntu-24.04-arm, command: build }
          - { name: macos-arm64, runner: macos-15, command: build }
          - { name: windows-x86_64, runner: windows-2025, command: build }
          - { name: sdist, runner: ubuntu-24.04, command: sdist }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The oldest Python that the abi3 wheel claims.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - uses: PyO3/maturin-action@v1
        with:
          command: ${{ matrix.command }}
          args: --out dist ${{ matrix.command == 'build' && '--release --locked' || '' }}
          # The same glibc as PyTorch's own wheels.
          manylinux: "2_28"
      - name: Install the artifact
        run: python -m pip install dist/* hypothesis pytest pytest-timeout pytest-xdist
      - name: Train
        working-directory: ${{ runner.temp }}
        run: muon-adamw train --steps 5
      - name: Check and time the step
        working-directory: ${{ runner.temp }}
        run: muon-adamw benchmark --device cpu | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Test the kernels on this CPU
        env:
          OMP_WAIT_POLICY: passive
        run: pytest -n auto tests/test_newton_schulz.py tests/test_muon_step.py tests/test_adamw_step.py
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist
          if-no-files-found: error
