# shellcheck shell=bash
# What the scripts share.

say() { printf '\n== %s\n' "$*" >&2; }

die() {
  printf '%s\n' "$*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

# need PROGRAM=PACKAGE...: installs the Debian package of each program that is missing.
need() {
  local pair missing=()
  for pair; do
    PATH=$PATH:/usr/sbin has "${pair%%=*}" || missing+=("${pair#*=}")
  done
  ((${#missing[@]})) || return 0
  has apt-get || die "Install these with your package manager (Debian's names), then run this again: ${missing[*]}"
  say "Installing system packages: ${missing[*]}"
  # One stale source is no reason to stop: the install says if it matters.
  as_root apt-get update -qq || true
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_rust() {
  PATH=$PATH:$HOME/.cargo/bin
  has cargo || die "Rust 1.95 or later is needed. Install it with rustup, then run this again."
  need cc=build-essential
}
