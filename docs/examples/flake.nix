{
  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";
  inputs.mcp-sandbox.url = "git+https://git.example.com/mcp-sandbox"; # where you got this repository
  inputs.mcp-sandbox.inputs.nixpkgs.follows = "nixpkgs";

  outputs = { nixpkgs, mcp-sandbox, ... }: {
    nixosConfigurations = nixpkgs.lib.genAttrs [ "sandbox" "production" ] (
      name:
      nixpkgs.lib.nixosSystem {
        modules = [
          mcp-sandbox.nixosModules.default
          ./hosts/${name} # the host's existing configuration
          ./${name}.nix # the file from step 2 or 3
        ];
      }
    );
  };
}
