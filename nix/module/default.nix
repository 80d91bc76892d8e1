# Both roles. Either works without the other.
{ lib, pkgs, ... }:
{
  imports = [
    ./server.nix
    ./agent.nix
    ./repositories.nix
    ./sandboxes.nix
    ./storage.nix
    ./kubernetes.nix
    ./proxy.nix
    ./gate-options.nix
    ./gate.nix
    ./gate-login.nix
  ];

  options.services.mcp-sandbox.package = lib.mkOption {
    type = lib.types.package;
    default = pkgs.mcp-sandbox or (pkgs.callPackage ../package.nix { });
    defaultText = lib.literalMD "this flake's package, built with the host's nixpkgs";
    description = "The package. The production role uses only its `gate` attribute, which is built separately.";
  };
}
