# Tests on real macOS and Windows machines, builds the release's artefacts, tries each on its own system, and for a
# tag publishes them.
name: release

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
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-latest, windows-latest, ubuntu-latest]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - run: cargo test --locked --package remuda-system
      - run: cargo build --locked --examples
      - run: cargo test --locked --test platforms

  build:
    runs-on: ubuntu-latest
    container: rust:1.95-bookworm
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/build-artefacts artefacts
      - uses: actions/upload-artifact@v4
        with:
          name: artefacts
          path: artefacts

  try:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-latest, target: x86_64-unknown-linux-musl }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl }
          - { runner: macos-latest, target: aarch64-apple-darwin }
          - { runner: windows-latest, target: x86_64-pc-windows-gnu }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 10
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: artefacts
      - if: runner.os != 'Windows'
        run: tar -xzf remuda-*-"$TARGET".tar.gz
      - if: runner.os == 'Windows'
        run: 7z x remuda-*-"$TARGET".zip
      - run: ./remuda demo

  publish:
    if: github.ref_type == 'tag'
    needs: [test, try]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: artefacts
      - name: Check that the tag names the version that was built
        run: test -e "remuda-${GITHUB_REF_NAME#v}.tgz"
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes remuda-* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
