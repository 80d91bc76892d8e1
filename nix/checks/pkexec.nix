# The gate's polkit rule brings no setuid pkexec to a host, and takes none away.
{
  pkgs,
  evaluate,
  verdict,
}:
let
  inherit (pkgs) lib;

  # polkit's module as 26.05 has it: the wrapper is always on. Later ones leave it off by themselves.
  polkit =
    { config, modulesPath, ... }:
    lib.updateManyAttrsByPath [
      {
        path = lib.splitString "." "config.content.security.wrappers.pkexec";
        update = wrapper: removeAttrs wrapper [ "enable" ];
      }
    ] (import "${modulesPath}/security/polkit.nix" { inherit config lib pkgs; });

  hasPkexec =
    host:
    (evaluate {
      disabledModules = [ "security/polkit.nix" ];
      imports = [
        polkit
        host
      ];
      services.mcp-sandbox.gate = {
        enable = true;
        projects.site = {
          user = "nobody";
          unit = "site.service";
        };
      };
    }).config.security.wrappers.pkexec.enable;
in
verdict "pkexec" (
  lib.optional (hasPkexec { }) "The gate brings pkexec"
  ++ lib.optional (
    !hasPkexec { security.polkit.enable = lib.mkDefault true; }
  ) "The gate takes the host's pkexec away"
)
