{
  description = "An MCP server that gives an AI agent a shell on one host and a narrow way to deploy on another";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";

  outputs =
    { self, nixpkgs }:
    let
      forEachSystem =
        make:
        nixpkgs.lib.genAttrs [ "x86_64-linux" "aarch64-linux" ] (
          system: make nixpkgs.legacyPackages.${system}
        );
    in
    {
      overlays.default = final: _: { mcp-sandbox = final.callPackage ./nix/package.nix { }; };

      nixosModules.default = ./nix/module;

      packages = forEachSystem (pkgs: rec {
        default = mcp-sandbox;
        mcp-sandbox = pkgs.callPackage ./nix/package.nix { };
        mcp-sandbox-gate = mcp-sandbox.gate;
        image = pkgs.callPackage ./nix/image.nix { inherit mcp-sandbox; };
      });

      devShells = forEachSystem (pkgs: {
        default = pkgs.callPackage ./nix/shell.nix { };
      });

      checks = forEachSystem (pkgs: import ./nix/checks { inherit pkgs nixpkgs self; });
    };
}
