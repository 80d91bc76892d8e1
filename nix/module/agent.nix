# The sandbox role's other half: the agent's user, its tools, and the runner that starts its shell.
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

  workspace = "/var/lib/mcp-sandbox-workspace";
  socket = "/run/mcp-sandbox-runner.sock";

  capabilities = "CAP_SETUID CAP_SETGID";

  python = pkgs.python3.buildEnv.override {
    extraLibs = [ pkgs.python3.pkgs.pip ];
    permitUserSite = true;
    # Wheels expect libstdc++ and zlib, and Nix's Python does not load through nix-ld.
    # For the whole environment, this path would break programs from another nixpkgs.
    makeWrapperArgs = [ "--suffix LD_LIBRARY_PATH : /etc/mcp-sandbox/libraries/lib" ];
    # pip's own wrapper sets PYTHONNOUSERSITE, which leaves it only the store to install into.
    postBuild = ''
      for pip in "$out"/bin/pip*; do
        rm "$pip"
        makeWrapper "$out/bin/python3" "$pip" --add-flags "-m pip"
      done
    '';
  };

  # Whether one of the Nix daemon's lists of users takes in the agent.
  nixLists =
    setting:
    lib.any
      (
        entry:
        lib.elem entry (
          [
            "*"
            "mcp-agent"
          ]
          ++ map (group: "@${group}") (common.groupsOf config "mcp-agent")
        )
      )
      (
        lib.concatMap (name: common.words (config.nix.settings.${name} or [ ])) [
          setting
          "extra-${setting}"
        ]
      );
  hasNix = lib.elem config.nix.package (cfg.agent.packages ++ cfg.agent.defaultPackages);

  inherit (cfg.settings.agent) network;
  isNetworkNarrowed = network == "none" || network == "domains";

  # The version of what the server and the runner say to each other.
  protocol = lib.head (
    builtins.match ".*pub const VERSION: u32 = ([0-9]+);.*" (
      builtins.readFile ../../src/protocol/runner.rs
    )
  );

  # A running process keeps the environment of the unit that started it, whatever has been switched to since.
  restartIncompatibleRunner = pkgs.writeShellScript "mcp-sandbox-restart-incompatible-runner" ''
    pid=$(systemctl show --property MainPID --value mcp-sandbox-runner.service)
    if [ "$pid" != 0 ] && ! grep -qzx RUNNER_PROTOCOL=${protocol} "/proc/$pid/environ"; then
      echo "Restarting the runner, which speaks another protocol than this release. That ends its jobs."
      systemctl try-restart mcp-sandbox-runner.service
    fi
  '';

  # As systemd reads MemoryMax. It refuses a limit of zero.
  isMemoryLimit =
    text:
    let
      size = "([0-9]+([.][0-9]+)? *[BKMGTPE]? *)+";
      share = "100%|[0-9]{1,2}([.][0-9]{1,2})?%|[0-9]{1,3}‰";
      matches = regex: builtins.match regex text != null;
    in
    matches "(infinity)?" || matches "${size}|${share}" && matches ".*[1-9].*";
in
{
  options.services.mcp-sandbox.agent = {
    packages = mkOption {
      type = types.listOf types.package;
      default = [ ];
      example = lib.literalExpression "[ pkgs.go pkgs.postgresql ]";
      description = "More programs for the agent. They override the default ones, and a change does not stop running jobs.";
    };
    defaultPackages = mkOption {
      type = types.listOf types.package;
      default = lib.optional cfg.agent.withNix config.nix.package ++ [
        python
        pkgs.curl
        pkgs.diffutils
        pkgs.file
        pkgs.findutils
        pkgs.gawk
        pkgs.gcc
        pkgs.git
        pkgs.git-lfs
        pkgs.gnugrep
        pkgs.gnumake
        pkgs.gnused
        pkgs.gnutar
        pkgs.gzip
        pkgs.jq
        pkgs.less
        pkgs.nodejs
        pkgs.openssh
        pkgs.patch
        pkgs.procps
        pkgs.ripgrep
        pkgs.unzip
        pkgs.util-linux
        pkgs.which
        pkgs.xz
        pkgs.zip
      ];
      defaultText = lib.literalMD "Nix, Python with pip, Node.js, GCC, make, git with LFS, OpenSSH, curl, jq, ripgrep, and the usual text and archive tools";
      description = "The programs that the agent has unless you replace this list. It always has bash and coreutils.";
    };
    withNix = mkOption {
      type = types.bool;
      default = true;
      description = "Whether the default programs include Nix. The host workspace sees the Nix daemon only if it has that program.";
    };
    nixReachesLinkLocal = mkOption {
      type = types.bool;
      default = false;
      description = "Whether the Nix daemon may connect to link-local addresses although the agent has Nix. A cloud's metadata service is there, and a fixed-output build could read it.";
    };
    network = mkOption {
      type = types.enum [
        "public"
        "domains"
        "none"
        "host"
      ];
      default = "public";
      description = "What [the host workspace can reach](network.md). `host` is the machine's own network, with its loopback and its LAN.";
    };
    domains = mkOption {
      type = types.listOf types.str;
      default = [ ];
      example = [ "*.example.com" ];
      description = "The names that the host workspace can reach, with `network = \"domains\"`.";
    };
    repositories = mkOption {
      type = types.nullOr (types.listOf types.str);
      default = null;
      description = "The listed repositories that the host workspace has, or `null` for all. With any, a token needs the scope `git` to use it.";
    };
    memoryMax = mkOption {
      type = types.str;
      default = "75%";
      description = "Memory for all of the agent's processes together, as systemd's `MemoryMax`. Builds by the Nix daemon do not count.";
    };
    tasksMax = mkOption {
      type = types.ints.positive;
      default = 4096;
      description = "Processes and threads that the agent can have at once. The host workspace gets half.";
    };
  };

  config = lib.mkIf cfg.enable {
    assertions = [
      {
        assertion = isMemoryLimit cfg.agent.memoryMax;
        message = ''
          services.mcp-sandbox.agent.memoryMax is "${cfg.agent.memoryMax}", which systemd would ignore, leaving no limit.
          Write a size such as "4G" or "512M", a share such as "75%", or "infinity".
        '';
      }
      {
        assertion = hasNix -> nixLists "allowed-users" || nixLists "trusted-users";
        message = ''
          nix.settings.allowed-users keeps the agent from the Nix daemon, so its nix commands would fail.
          Add "mcp-agent" to it, or set services.mcp-sandbox.agent.withNix = false.
        '';
      }
    ];
    warnings =
      lib.optional (nixLists "trusted-users") "nix.settings.trusted-users includes mcp-agent. That makes the agent as good as root, and it can read the server's secrets."
      ++
        lib.optional (hasNix && isNetworkNarrowed)
          "services.mcp-sandbox.agent.network is \"${network}\", but the Nix daemon fetches any URL for the agent. Set services.mcp-sandbox.agent.withNix = false."
      ++
        lib.optional (config.networking.proxy.envVars != { } && network != "host")
          "networking.proxy is set, and the agent's workspace reaches a proxy only at a public address. List it in services.mcp-sandbox.settings.sandboxes.private_hosts, or set services.mcp-sandbox.agent.network = \"host\".";

    # They divert a workspace's connections, and could not be loaded later under security.lockKernelModules.
    boot.kernelModules = [
      "nf_tables"
      "nft_socket"
      "nft_tproxy"
    ];

    # A fixed-output build has the machine's network. The second is Amazon's metadata service.
    systemd.services.nix-daemon = lib.mkIf (hasNix && !cfg.agent.nixReachesLinkLocal) {
      serviceConfig.IPAddressDeny = [
        "link-local"
        "fd00:ec2::254"
      ];
    };

    users = common.systemUser "mcp-agent" { home = workspace; };

    # Prebuilt binaries from npm and PyPI look for a loader at the usual path.
    programs.nix-ld.enable = lib.mkDefault true;

    # The environment names only these links, so a change behind them needs no new runner.
    environment.etc."mcp-sandbox/tools".source = pkgs.buildEnv {
      name = "mcp-sandbox-tools";
      paths =
        cfg.agent.packages
        ++ map lib.lowPrio (
          [
            pkgs.bashInteractive
            pkgs.coreutils
          ]
          ++ cfg.agent.defaultPackages
        );
      pathsToLink = [ "/bin" ];
      ignoreCollisions = true;
    };
    environment.etc."mcp-sandbox/libraries".source = pkgs.buildEnv {
      name = "mcp-sandbox-libraries";
      paths = map lib.getLib [
        pkgs.stdenv.cc.cc
        pkgs.zlib
      ];
      pathsToLink = [ "/lib" ];
    };

    services.mcp-sandbox.settings = {
      runner_socket = socket;
      agent = {
        user = lib.mkDefault "mcp-agent";
        network = lib.mkDefault cfg.agent.network;
        domains = lib.mkDefault cfg.agent.domains;
        repositories = lib.mkIf (cfg.agent.repositories != null) cfg.agent.repositories;
        # It has the daemon's socket. No sandbox is shown this.
        read_only = lib.optional hasNix "/nix/var/nix";
      };
      # A unit gets none of a login's variables. These are NixOS's own, and the runner adds what every workspace has.
      agent.env = lib.mapAttrs (_: lib.mkDefault) (
        {
          PATH = "/etc/mcp-sandbox/tools/bin";
          SHELL = "/etc/mcp-sandbox/tools/bin/bash";
          SSL_CERT_FILE = "/etc/ssl/certs/ca-certificates.crt";
          TZDIR = "/etc/zoneinfo";
          NIX_CONFIG = "extra-experimental-features = nix-command flakes";
          NIX_PATH = lib.concatStringsSep ":" config.nix.nixPath;
          NIX_REMOTE = "daemon";
        }
        // lib.filterAttrs (name: _: lib.hasPrefix "NIX_LD" name) config.environment.sessionVariables
        // config.networking.proxy.envVars
      );
    };

    systemd.sockets.mcp-sandbox-runner = common.socketFor "mcp-sandbox" socket;

    # As root, and outside the server's confinement.
    systemd.services.mcp-sandbox.serviceConfig.ExecStartPre = [ "+${restartIncompatibleRunner}" ];

    systemd.services.mcp-sandbox-runner = {
      description = "mcp-sandbox runner: the agent's processes";
      requires = [ "mcp-sandbox-runner.socket" ];
      after = [ "mcp-sandbox-runner.socket" ];
      path = [ pkgs.bubblewrap ];
      environment.RUNNER_PROTOCOL = protocol;
      # A restart ends the agent's jobs. `mcp-sandbox doctor` says when one is due.
      restartIfChanged = false;
      # The agent can stop or kill the runner as often as it likes.
      startLimitIntervalSec = 0;
      serviceConfig = {
        Type = "notify";
        ExecStart = "${lib.getExe cfg.package} runner --data /var/lib/mcp-sandbox-runner --workspace ${workspace}";
        Restart = "always";
        WatchdogSec = 20;
        WatchdogSignal = "SIGKILL";
        TimeoutStopSec = 5;
        User = "mcp-agent";
        Group = "mcp-agent";
        StateDirectory = [
          "mcp-sandbox-runner"
          (baseNameOf workspace)
        ];
        StateDirectoryMode = "0700";

        Delegate = true;
        MemoryMax = cfg.agent.memoryMax;
        MemorySwapMax = 0;
        TasksMax = cfg.agent.tasksMax;
        CPUWeight = 50;
        LimitNOFILE = "8192:524288";
        # Only the process that took too much dies, not the whole unit.
        OOMPolicy = "continue";

        # To map the users of images. The runner gives both up before it reads a request.
        AmbientCapabilities = capabilities;
        CapabilityBoundingSet = capabilities;

        # Jobs inherit all this. More of it would break compilers, JITs or bubblewrap, and
        # ProtectProc would hide a job such as ssh-agent from the worker that has to stop it.
        NoNewPrivileges = true;
        PrivateTmp = true;
        ProtectHome = true;
        ProtectSystem = "strict";
      };
    };
  };
}
