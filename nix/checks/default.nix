{
  pkgs,
  nixpkgs,
  self,
}:
let
  inherit (pkgs) lib;

  # A NixOS system with the module, complete enough to build.
  evaluate =
    module:
    nixpkgs.lib.nixosSystem {
      modules = [
        self.nixosModules.default
        module
        {
          nixpkgs.pkgs = pkgs;
          boot.isContainer = true;
          documentation.enable = false;
          system.stateVersion = "26.05";
        }
      ];
    };

  # Fails as it is evaluated, so that `nix flake check --no-build` runs it too.
  verdict =
    name: problems:
    pkgs.runCommandLocal name { } (
      if problems == [ ] then "touch $out" else throw (lib.concatLines problems)
    );

  # Every Nix file in that directory is a test, so that none is forgotten.
  vmTests = lib.mapAttrs' (
    file: _:
    lib.nameValuePair "vm-${lib.removeSuffix ".nix" file}" (
      pkgs.testers.runNixOSTest {
        imports = [ ../../vm-tests/${file} ];
        defaults.imports = [
          self.nixosModules.default
          ../../vm-tests/common/node.nix
        ];
      }
    )
  ) (lib.filterAttrs (file: _: lib.hasSuffix ".nix" file) (builtins.readDir ../../vm-tests));

  arguments = { inherit pkgs evaluate verdict; };
in
vmTests
// {
  package = self.packages.${pkgs.stdenv.hostPlatform.system}.default;
  gate-package = self.packages.${pkgs.stdenv.hostPlatform.system}.mcp-sandbox-gate;
  assertions = import ./assertions.nix arguments;
  examples = import ./examples.nix (arguments // { inherit self; });
  pkexec = import ./pkexec.nix arguments;
  option-reference = import ./option-reference.nix arguments;
  rejected-settings = import ./rejected-settings.nix { inherit pkgs evaluate; };
}
