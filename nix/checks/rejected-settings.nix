# A configuration that the programs' own checks refuse fails the build, with their message.
{ pkgs, evaluate }:
let
  inherit
    (evaluate {
      services.mcp-sandbox = {
        enable = true;
        settings.limits.calls_per_minit = 1;
        gate.enable = true;
        gate.projects.app = {
          user = "nobody";
          deploy = [ "true" ];
        };
      };
    })
    config
    ;

  cases = [
    {
      file = config.environment.etc."mcp-sandbox/config.toml".source;
      message = "calls_per_minute";
    }
    {
      file = config.environment.etc."mcp-sandbox/gate.toml".source;
      message = "says what may be deployed";
    }
  ];
in
pkgs.runCommandLocal "rejected-settings" { passthru = { inherit cases; }; } ''
  ${pkgs.lib.concatMapStringsSep "\n" (
    { file, message }: "grep -F '${message}' ${pkgs.testers.testBuildFailure file}/testBuildFailure.log"
  ) cases}
  touch $out
''
