# HTTPS on port 443, through nginx.
{
  config,
  lib,
  pkgs,
  ...
}:
let
  common = import ./common.nix { inherit lib pkgs; };
  cfg = config.services.mcp-sandbox;

  # The server believes a forwarded address only on this socket, which the agent cannot open.
  socket = "/run/mcp-sandbox-proxy.sock";

  site = {
    forceSSL = true;
    # By default, nginx refuses a request header over 8 KiB, and answers 502 to a reply with 4 KiB of them.
    extraConfig = ''
      large_client_header_buffers 4 64k;
      proxy_buffer_size 64k;
      proxy_buffers 4 64k;
      proxy_busy_buffers_size 128k;
    '';
    locations."/" = {
      proxyPass = "http://unix:${socket}";
      proxyWebsockets = true;
      recommendedProxySettings = true;
      # The server has its own limits, and reads no large body from a stranger.
      extraConfig = ''
        client_max_body_size 0;
        proxy_request_buffering off;
        proxy_buffering off;
        proxy_read_timeout 120s;
      '';
    };
  };

  domainOption =
    description:
    lib.mkOption {
      type = lib.types.nullOr (lib.types.strMatching "[a-z0-9.-]+");
      default = null;
      inherit description;
    };
  previews = "*.${cfg.previewDomain}";
  needsWildcard =
    cfg.previewDomain != null && config.services.nginx.virtualHosts.${previews}.useACMEHost != null;
in
{
  options.services.mcp-sandbox = {
    domain = domainOption ''
      The public host name. It sets up nginx with an ACME certificate, and opens ports 80 and 443.
      You also need `security.acme.acceptTerms`. Without it, the server answers on loopback only.'';
    previewDomain = domainOption ''
      Each shared port gets a name below this domain. It needs a wildcard DNS record, and a wildcard
      certificate, for which you set `security.acme.certs.<previewDomain>.dnsProvider`.'';
  };

  config = lib.mkMerge [
    (lib.mkIf cfg.enable {
      assertions = [
        {
          assertion = cfg.previewDomain != null -> cfg.domain != null;
          message = ''
            services.mcp-sandbox.previewDomain needs services.mcp-sandbox.domain, which sets up nginx.
            Set that too. Behind a proxy of your own, set settings.preview_domain and settings.public_url instead.
          '';
        }
      ];
    })
    (lib.mkIf (cfg.enable && cfg.domain != null) {
      assertions = lib.optional needsWildcard {
        assertion = config.security.acme.certs.${cfg.previewDomain}.dnsProvider != null;
        message = ''
          services.mcp-sandbox.previewDomain needs a wildcard certificate, which only a DNS challenge gives.
          Set security.acme.certs."${cfg.previewDomain}".dnsProvider, and that provider's credentials.
        '';
      };

      services.mcp-sandbox.settings.public_url = "https://${cfg.domain}";

      systemd.sockets.mcp-sandbox-proxy = lib.mkMerge [
        (common.socketFor config.services.nginx.group socket)
        { socketConfig.Service = "mcp-sandbox.service"; }
      ];
      systemd.services.mcp-sandbox = {
        requires = [ "mcp-sandbox-proxy.socket" ];
        after = [ "mcp-sandbox-proxy.socket" ];
      };

      networking.firewall.allowedTCPPorts = [
        80
        443
      ];

      services.mcp-sandbox.settings.preview_domain = lib.mkIf (
        cfg.previewDomain != null
      ) cfg.previewDomain;
      security.acme.certs = lib.mkIf needsWildcard {
        ${cfg.previewDomain} = {
          domain = previews;
          inherit (config.services.nginx) group;
        };
      };

      services.nginx = {
        enable = true;
        virtualHosts = {
          ${cfg.domain} = site // {
            enableACME = lib.mkDefault true;
          };
        }
        // lib.optionalAttrs (cfg.previewDomain != null) {
          ${previews} = site // {
            useACMEHost = lib.mkDefault cfg.previewDomain;
          };
        };
      };
    })
  ];
}
