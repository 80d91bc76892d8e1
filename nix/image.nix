# The same image as the Containerfile's, from nixpkgs.
{
  pkgs,
  dockerTools,
  mcp-sandbox,
  writeTextDir,
}:
dockerTools.buildLayeredImage {
  name = "mcp-sandbox";
  tag = mcp-sandbox.version;

  contents = [
    mcp-sandbox
    (writeTextDir "etc/mcp-sandbox/config.toml" (builtins.readFile ../deploy/container.toml))
    (pkgs.python3.withPackages (python: [ python.pip ]))
    dockerTools.caCertificates
    dockerTools.usrBinEnv
    pkgs.bashInteractive
    pkgs.coreutils
    pkgs.curl
    pkgs.diffutils
    pkgs.findutils
    pkgs.gawk
    pkgs.gitMinimal
    pkgs.gnugrep
    pkgs.gnused
    pkgs.gnutar
    pkgs.gzip
    pkgs.nodejs
    pkgs.openssh
    pkgs.procps
    pkgs.tini
  ];

  # A workspace has files of its own mounted over these two, so they must not be links into the store.
  fakeRootCommands = ''
    install -d -m 1777 tmp
    install -d -m 700 -o 1000 -g 1000 data
    printf 'root:x:0:0::/root:/bin/sh\nmcp-sandbox:x:1000:1000::/data:/bin/sh\n' >etc/passwd
    printf 'root:x:0:\nmcp-sandbox:x:1000:\n' >etc/group
  '';

  config = {
    User = "1000:1000";
    Env = [
      "PATH=/bin"
      "SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt"
    ];
    Entrypoint = [
      "tini"
      "--"
      "mcp-sandbox"
    ];
    Cmd = [ "serve" ];
    ExposedPorts."8750/tcp" = { };
    Healthcheck.Test = [
      "CMD"
      "curl"
      "-fsS"
      "http://127.0.0.1:8750/health"
    ];
  };
}
