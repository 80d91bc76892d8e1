# Throw-away sandboxes. Their other settings are under `settings.sandboxes`.
{
  config,
  lib,
  pkgs,
  ...
}:
let
  inherit (lib) mkOption types;
  common = import ./common.nix { inherit lib pkgs; };
  cfg = config.services.mcp-sandbox;

  # A credential's name cannot have the colon of a port.
  secretOf = registry: "registry-${lib.replaceStrings [ ":" ] [ "_" ] registry}";
in
{
  options.services.mcp-sandbox.sandboxes = {
    browser = mkOption {
      type = types.nullOr types.package;
      default = pkgs.chromium;
      defaultText = lib.literalExpression "pkgs.chromium";
      description = "The Chromium that `sandbox_browse` uses. Without one, the system is far smaller, and that tool says what is missing.";
    };

    images = mkOption {
      type = types.listOf types.str;
      default = [ "docker.io/library/*" ];
      example = [
        "python"
        "registry.example.com/team/*"
      ];
      description = "The [images](images.md#allowed-images) that a sandbox may be made from. An empty list allows none.";
    };

    registries = mkOption {
      default = { };
      description = "Registries that need a password, each by its host and any port.";
      type = types.attrsOf (
        types.submodule {
          options.authFile = common.secretOption "A file with `user:password`.";
        }
      );
    };

    templates = mkOption {
      default = { };
      description = "Your own templates for `sandbox_create`. Every other key of [`sandboxes`](sandboxes.md#settings) goes under `settings.sandboxes`.";
      type = types.attrsOf (
        types.submodule {
          options = {
            source = mkOption {
              type = types.nullOr types.path;
              default = null;
              description = "A directory that is copied into each new sandbox.";
            };
            image = mkOption {
              type = types.nullOr types.str;
              default = null;
              example = "golang:1.24";
              description = "The image that these sandboxes are made from. It need not be in `sandboxes.images`.";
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
    assertions = lib.mapAttrsToList (name: template: {
      assertion = template.image == null || template.packages == [ ];
      message = ''
        services.mcp-sandbox.sandboxes.templates.${name} has an image, in which the Nix store and so its packages are not seen.
        Put those programs into the image, or leave the image out.
      '';
    }) cfg.sandboxes.templates;

    services.mcp-sandbox = {
      agent.packages = lib.optional (cfg.sandboxes.browser != null) cfg.sandboxes.browser;
      secrets = lib.mapAttrs' (
        name: registry:
        lib.nameValuePair (secretOf name) {
          option = "sandboxes.registries.\"${name}\".authFile";
          file = registry.authFile;
        }
      ) cfg.sandboxes.registries;
      settings.sandboxes = {
        images = lib.mkDefault cfg.sandboxes.images;
        registries = lib.mapAttrs (name: _: {
          auth_file = common.credential cfg.secrets (secretOf name);
        }) cfg.sandboxes.registries;
        templates = lib.mapAttrs (name: template: {
          inherit (template) instructions;
          directory = lib.mkIf (template.source != null) "${template.source}";
          image = lib.mkIf (template.image != null) template.image;
          path = [ "/etc/mcp-sandbox/templates/${name}/bin" ];
        }) cfg.sandboxes.templates;
      };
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
