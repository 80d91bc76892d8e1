# Images, forks and disk limits under the runner's unit: first on the host's disk, then on a file system of their own.
{ lib, ... }:
{
  name = "mcp-sandbox-storage";

  nodes.sandbox =
    { pkgs, ... }:
    let
      registry = (pkgs.formats.json { }).generate "registry.yml" {
        version = "0.1";
        http.addr = "127.0.0.1:5000";
        log.level = "error";
        storage.filesystem.rootdirectory = "/var/lib/registry";
        auth.htpasswd = {
          realm = "test";
          # The user me, with the password secret.
          path = pkgs.writeText "users" "me:$2y$04$S1QSTa6SqUjal1ya4kmWa.aEXlZby8SiVVV1ZXOCyh2nxrDfEMGIC";
        };
      };
    in
    {
      services.mcp-sandbox = {
        enable = true;
        sandboxes.images = [ "localhost:5000/*" ];
        sandboxes.registries."localhost:5000".authFile = "/etc/registry-password";
        settings.sandboxes = {
          max = 5;
          sizes.small.disk_mb = 30;
          sizes.medium.disk_mb = 60;
        };
      };
      environment.etc.registry-password = {
        text = "me:secret";
        mode = "0400";
      };
      environment.etc.busybox.source = "${pkgs.pkgsStatic.busybox}/bin/busybox";
      systemd.services.registry = {
        wantedBy = [ "multi-user.target" ];
        script = "exec ${pkgs.distribution}/bin/registry serve ${registry}";
      };

      system.switch.enable = true;
      specialisation = {
        own.configuration.services.mcp-sandbox.sandboxes.storage.size = "320M";
        larger.configuration.services.mcp-sandbox = {
          sandboxes.storage.size = "400M";
          settings.sandboxes.sizes.large.disk_mb = 100;
        };
      };
    };

  testScript = lib.concatMapStringsSep "\n" builtins.readFile [
    ./common/client.py
    ./storage.py
  ];
}
