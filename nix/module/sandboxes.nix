# Throw-away sandboxes. Their other settings are under `settings.sandboxes`.
{
  config,
  lib,
  pkgs,
  ...
}:
let
  inherit (lib) mkOption types;
  cfg = config.services.mcp-sandbox;
in
{
  options.services.mcp-sandbox.sandboxes = {
    browser = mkOption {
      type = types.nullOr types.package;
      default = pkgs.chromium;
      defaultText = lib.literalExpression "pkgs.chromium";
      description = "The Chromium that `sandbox_browse` uses. Without one, the system is far smaller, and that tool says what is missing.";
    };

    templates = mkOption {
      default = { };
      description = "Your own starters for `sandbox_create`. Every other key of [`sandboxes`](sandboxes.md#settings) goes under `settings.sandboxes`.";
      type = types.attrsOf (
        types.submodule {
          options = {
            source = mkOption {
              type = types.nullOr types.path;
              default = null;
              description = "A directory that is copied into each new sandbox.";
            };
            packages = mkOption {
              type = types.listOf types.package;
              default = [ ];
              description = "Programs that these sandboxes have beside the agent's usual ones.";
            };
            instructions = mkOption {
              type = types.str;
              default = "";
              description = "What the agent is told about how to start it.";
            };
          };
        }
      );
    };
  };

  config = lib.mkIf cfg.enable {
    services.mcp-sandbox = {
      agent.packages = lib.optional (cfg.sandboxes.browser != null) cfg.sandboxes.browser;
      settings.sandboxes.templates = lib.mapAttrs (name: template: {
        inherit (template) instructions;
        directory = lib.mkIf (template.source != null) "${template.source}";
        path = [ "/etc/mcp-sandbox/templates/${name}/bin" ];
      }) cfg.sandboxes.templates;
    };

    # A sandbox outlives a garbage collection, so it must not hold on to store paths.
    environment.etc = lib.mapAttrs' (
      name: template:
      lib.nameValuePair "mcp-sandbox/templates/${name}" {
        source = pkgs.buildEnv {
          name = "mcp-sandbox-template-${name}";
          paths = template.packages;
          pathsToLink = [ "/bin" ];
        };
      }
    ) cfg.sandboxes.templates;

    # A server has no fonts otherwise, and screenshots would show no text.
    fonts.packages = lib.optional (cfg.sandboxes.browser != null) pkgs.dejavu_fonts;
  };
}
