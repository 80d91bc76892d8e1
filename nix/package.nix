{
  lib,
  rustPlatform,
  makeBinaryWrapper,
  bashInteractive,
  bubblewrap,
  coreutils,
}:
let
  manifest = (lib.importTOML ../Cargo.toml).package;
in
rustPlatform.buildRustPackage {
  pname = manifest.name;
  inherit (manifest) version;

  src = lib.fileset.toSource {
    root = ../.;
    fileset = lib.fileset.unions [
      ../Cargo.toml
      ../Cargo.lock
      ../benches/measure
      ../fuzz
      ../src
    ];
  };
  cargoLock.lockFile = ../Cargo.lock;

  # A production host takes `gate` alone, which refers to none of the server's helpers.
  outputs = [
    "out"
    "gate"
  ];

  nativeBuildInputs = [ makeBinaryWrapper ];

  # The other tests need sshd, namespaces and a browser. The VM tests stand in for them.
  cargoTestFlags = [ "--lib" ];

  postInstall = ''
    moveToOutput bin/mcp-sandbox-gate "$gate"
    wrapProgram "$out/bin/mcp-sandbox" --suffix PATH : ${
      lib.makeBinPath [
        bubblewrap
        bashInteractive
        coreutils
      ]
    }
  '';

  meta = {
    inherit (manifest) description;
    license = lib.licenses.mit;
    mainProgram = "mcp-sandbox";
    platforms = lib.platforms.linux;
  };
}
