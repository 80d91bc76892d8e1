# Sandboxes as pods in a cluster. The server has its credential, and the runner never does.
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
  cluster = cfg.sandboxes.kubernetes;

  optionalText =
    description:
    mkOption {
      inherit description;
      type = types.nullOr types.str;
      default = null;
    };
  ifSet = value: lib.mkIf (value != null) value;
in
{
  options.services.mcp-sandbox.sandboxes.kubernetes = {
    enable = lib.mkEnableOption "[pods in a cluster](kubernetes.md) as new sandboxes";
    namespace = mkOption {
      type = types.str;
      default = "mcp-sandbox";
      description = "The namespace in which they run.";
    };
    kubeconfigFile = common.secretOption "A kubeconfig that has its token or key, and the cluster's certificate, within it. Required.";
    image = optionalText "The default image. Required.";
    runtimeClass = optionalText "A runtime class, such as gVisor's or Kata's.";
    storageClass = optionalText "The storage class of their volume claims, if it is not the cluster's default.";
    nodeSelector = mkOption {
      type = types.attrsOf types.str;
      default = { };
      description = "Labels that their nodes must have.";
    };
    tolerations = mkOption {
      type = types.listOf (types.attrsOf (types.either types.str types.int));
      default = [ ];
      description = "The taints that their pods tolerate, each as in a pod's manifest.";
    };
    annotations = mkOption {
      type = types.attrsOf types.str;
      default = { };
      description = "Annotations for their pods, such as those that keep an autoscaler from evicting them.";
    };
    priorityClass = optionalText "The priority class of their pods.";
    allowNodeTraffic = mkOption {
      type = types.bool;
      default = false;
      description = "Whether to accept a network plugin that [lets a pod reach its own node](kubernetes.md#network).";
    };
  };

  config = lib.mkIf (cfg.enable && cluster.enable) {
    assertions = [
      {
        assertion = cluster.kubeconfigFile != null && cluster.image != null;
        message = "services.mcp-sandbox.sandboxes.kubernetes needs both kubeconfigFile and image.";
      }
    ]
    ++ lib.mapAttrsToList (name: template: {
      assertion = template.packages == [ ];
      message = ''
        services.mcp-sandbox.sandboxes.templates.${name} has packages, which a pod does not see.
        Put those programs into an image, and give the template that.
      '';
    }) cfg.sandboxes.templates;

    services.mcp-sandbox = {
      secrets.kubeconfig = {
        option = "sandboxes.kubernetes.kubeconfigFile";
        file = cluster.kubeconfigFile;
      };
      settings.sandboxes.kubernetes = {
        inherit (cluster) namespace;
        kubeconfig_file = common.credential cfg.secrets "kubeconfig";
        image = ifSet cluster.image;
        runtime_class = ifSet cluster.runtimeClass;
        storage_class = ifSet cluster.storageClass;
        node_selector = cluster.nodeSelector;
        inherit (cluster) tolerations annotations;
        priority_class = ifSet cluster.priorityClass;
        allow_node_traffic = cluster.allowNodeTraffic;
      };
    };
  };
}
