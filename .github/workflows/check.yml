name: check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  flake:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # It also opens /dev/kvm to Nix, for the VM tests.
      - uses: cachix/install-nix-action@v31
      - run: nix flake check --print-build-logs
