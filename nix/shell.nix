{ pkgs }:
pkgs.mkShell {
  packages = [
    pkgs.actionlint
    pkgs.bubblewrap
    pkgs.cargo
    pkgs.chromium
    pkgs.clippy
    pkgs.curl
    pkgs.deadnix
    pkgs.git
    pkgs.git-lfs
    pkgs.go
    pkgs.jdk
    pkgs.maven
    pkgs.nginx
    pkgs.nixfmt
    pkgs.nodejs
    pkgs.openssh
    pkgs.python3
    pkgs.ruff
    pkgs.rustc
    pkgs.rustfmt
    pkgs.shellcheck
    pkgs.sqlite
    pkgs.statix
    pkgs.ty
  ];
  env.SSHD = "${pkgs.openssh}/bin/sshd";
}
