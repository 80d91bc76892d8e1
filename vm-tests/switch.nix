# Upgrades by `switch-to-configuration`, which is what `nixos-rebuild switch` runs.
{ lib, ... }:
{
  name = "mcp-sandbox-switch";

  nodes.sandbox =
    { pkgs, ... }:
    let
      # To a switch, a release is new when its path is.
      package = pkgs.runCommand "mcp-sandbox-next" { meta.mainProgram = "mcp-sandbox"; } ''
        mkdir -p $out/bin
        cp ${lib.getExe (pkgs.callPackage ../nix/package.nix { })} $out/bin
      '';
      upgrade.services.mcp-sandbox = {
        inherit package;
        agent.packages = [ (pkgs.writeShellScriptBin "new-tool" "echo new") ];
      };
    in
    {
      services.mcp-sandbox.enable = true;
      system.switch.enable = true;
      specialisation = {
        upgraded.configuration = upgrade;
        moved.configuration = lib.recursiveUpdate upgrade {
          services.mcp-sandbox.settings.listen = "127.0.0.1:8760";
        };
      };
    };

  testScript = lib.concatMapStringsSep "\n" builtins.readFile [
    ./common/client.py
    ./switch.py
  ];
}
