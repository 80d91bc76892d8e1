# nixpkgs with Debian's compiler and programs at the bottom, in place of those from the binary cache.
# Everything above them is nixpkgs' own: stdenv's phases, the cargo hooks and the wrapper.
let
  nixpkgs = /mnt/nixpkgs;

  overlay =
    final: _:
    let
      linked =
        name: programs: passthru:
        final.runCommand name { inherit passthru; } ''
          mkdir -p $out/bin
          ln -s -t $out/bin ${programs}
        '';
      debian = name: linked name "$(grep '^/usr/bin/.' /var/lib/dpkg/info/${name}.list)" { };
      rust = name: linked name "/mnt/rust/bin/${name}";
    in
    {
      bash = debian "bash";
      bashInteractive = final.bash;
      bashNonInteractive = final.bash;
      runtimeShell = "/bin/bash";
      bubblewrap = debian "bubblewrap";
      coreutils = debian "coreutils";
      diffutils = debian "diffutils";
      gitMinimal = debian "git";
      openssh = debian "openssh-client";

      rustPlatform = final.makeRustPlatform {
        cargo = rust "cargo" { };
        rustc = rust "rustc" {
          targetPlatforms = [ builtins.currentSystem ];
          badTargetPlatforms = [ ];
        };
        cargo-auditable.meta.broken = true;
        stdenv = final.stdenv.override {
          extraNativeBuildInputs = [ (nixpkgs + /pkgs/development/tools/misc/patchelf/setup-hook.sh) ];
        };
      };
    };
in
import nixpkgs {
  config = { };
  overlays = [
    overlay
    (final: _: { mcp-sandbox = final.callPackage ../../nix/package.nix { }; })
  ];
  # The third stage would build xz and patchelf from source.
  stdenvStages =
    arguments:
    arguments.lib.take 2 (
      import (nixpkgs + /pkgs/stdenv/native) (removeAttrs arguments [ "crossOverlays" ])
    );
}
