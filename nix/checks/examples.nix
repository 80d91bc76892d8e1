# The manual's two hosts evaluate to whole systems, and the manual shows exactly these files.
{
  pkgs,
  evaluate,
  verdict,
}:
let
  inherit (pkgs) lib;
  manual = builtins.readFile ../../docs/nixos.md;
  systems = lib.genAttrs [ "sandbox" "production" ] (name: evaluate ../../docs/examples/${name}.nix);

  check =
    name: system:
    let
      text = builtins.readFile ../../docs/examples/${name}.nix;
    in
    builtins.seq system.config.system.build.toplevel.drvPath (
      lib.optional (
        lib.replaceStrings [ text ] [ "" ] manual == manual
      ) "docs/nixos.md differs from docs/examples/${name}.nix"
    );

  production = systems.production.config;
  hasServer =
    production.systemd.services ? mcp-sandbox
    || lib.elem production.services.mcp-sandbox.package.outPath (
      map toString production.environment.systemPackages
    );
in
verdict "examples" (
  lib.concatLists (lib.mapAttrsToList check systems)
  ++ lib.optional (
    hasServer || production.environment.etc ? "mcp-sandbox/tools"
  ) "The production role brings the sandbox's programs"
)
