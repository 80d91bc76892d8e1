name: check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # scripts/test installs Debian's packages. The tests make namespaces and mounts, and they need a process 1 that
    # reaps. /tmp is a volume because an overlay cannot be written inside the container's own.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init --volume /tmp
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup component add clippy rustfmt
      - run: scripts/test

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
