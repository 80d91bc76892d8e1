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

need_browser() { has chromium-browser || has google-chrome || need chromium=chromium; }

cache=${XDG_CACHE_HOME:-$HOME/.cache}/mcp-sandbox

# once NAME KEY COMMAND...: runs the command unless it last succeeded with the same key.
once() {
  local stamp=$cache/$1.stamp key=$2
  [[ $(cat "$stamp" 2>/dev/null) == "$key" && -d $cache/$1 ]] && return
  say "Installing into $cache/$1: $key"
  rm -rf "${cache:?}/$1"
  mkdir -p "$cache"
  "${@:3}"
  echo "$key" >"$stamp"
}

# A root with apt, and with other versions of Python and Node than Debian 12 has.
make_debian_image() {
  need mmdebstrap=mmdebstrap
  mkdir -p "$cache/image"
  as_root mmdebstrap --quiet --variant=apt --include=ca-certificates,python3-pip,npm \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' trixie "$cache/image/debian.tar"
}

need_debian_image() {
  once image trixie make_debian_image
  export DEBIAN_IMAGE=$cache/image/debian.tar
}

# Prints why no cluster can be started here, if none can.
cluster_lacks() {
  if ((EUID != 0)); then
    echo "it needs root"
  elif [[ ! -d /sys/fs/cgroup/memory ]]; then
    echo "it needs cgroup v1"
  elif ! has micromamba; then
    echo "it needs micromamba, to install Kubernetes"
  fi
}

# in_cluster PROGRAM COMMAND...: runs the command beside a new cluster, which has the server's image with that program.
in_cluster() {
  need containerd=containerd buildah=buildah nft=nftables ip=iproute2 strip=binutils openssl=openssl python3=python3 \
    docker-registry=docker-registry /bin/busybox=busybox-static bwrap=bubblewrap git=git mmdebstrap=mmdebstrap
  local programs=(kubernetes-{server,node,client}"=1.34" etcd runc cni-plugins)
  once cluster "${programs[*]}" micromamba create --yes --quiet --prefix "$cache/cluster" --channel conda-forge "${programs[@]}"
  need_debian_image
  once cluster/gvisor trixie mmdebstrap --quiet --variant=extract --include=runsc trixie "$cache/cluster/gvisor"
  tests/cluster/make-images "$DEBIAN_IMAGE" "$1" "$cache/cluster-images"
  CLUSTER_PROGRAM=$cache/cluster-images/program/out/bin/mcp-sandbox tests/cluster/run "$cache"/cluster{,-images} "${@:2}"
}
