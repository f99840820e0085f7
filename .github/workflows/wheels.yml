# Builds a wheel for every supported Python and platform; pyproject.toml has the settings.
# A tag such as v0.2.0 attaches them to a release.
name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [.github/workflows/wheels.yml, pyproject.toml, "backends/native/**/CMakeLists.txt"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: pipx run cibuildwheel==4.4.0 --output-dir wheels
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.os }}
          path: wheels/*.whl

  check:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v7
        with:
          name: wheels-${{ matrix.os }}
          path: wheels
      - run: scripts/check_install.sh python wheels/*-cp"${VERSION/./}"-*.whl
        env:
          VERSION: ${{ matrix.python }}

  release:
    if: github.ref_type == 'tag'
    needs: check
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          merge-multiple: true
      # The pattern matches nothing, and the step fails, unless the tag is the package's version.
      - run: gh release create "$GITHUB_REF_NAME" --generate-notes runner-"${GITHUB_REF_NAME#v}"-*.whl
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
