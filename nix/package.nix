{
  lib,
  rustPlatform,
  makeBinaryWrapper,
  bashInteractive,
  bubblewrap,
  coreutils,
  gitMinimal,
  openssh,
}:
let
  manifest = (lib.importTOML ../Cargo.toml).package;

  # The other tests need sshd, namespaces and a browser. The VM tests stand in for them.
  cargoTestFlags = [ "--lib" ];

  metaFor = mainProgram: {
    inherit mainProgram;
    inherit (manifest) description;
    license = lib.licenses.mit;
    platforms = lib.platforms.linux;
  };
in
rustPlatform.buildRustPackage (server: {
  pname = manifest.name;
  inherit (manifest) version;

  src = lib.fileset.toSource {
    root = ../.;
    fileset = lib.fileset.unions [
      ../Cargo.toml
      ../Cargo.lock
      ../fuzz
      ../src
      ../tests/fixtures/format-2/project.json
    ];
  };
  cargoLock.lockFile = ../Cargo.lock;

  nativeBuildInputs = [ makeBinaryWrapper ];
  cargoBuildFlags = [ "--bin=mcp-sandbox" ];
  buildFeatures = [ "kubernetes" ];
  inherit cargoTestFlags;

  postInstall = ''
    wrapProgram "$out/bin/mcp-sandbox" --suffix PATH : ${
      lib.makeBinPath [
        bubblewrap
        bashInteractive
        coreutils
        gitMinimal
        openssh
      ]
    }
  '';

  # All that a production host builds: none of the server's code or dependencies.
  passthru.gate = rustPlatform.buildRustPackage {
    pname = "mcp-sandbox-gate";
    inherit (server)
      version
      src
      patches
      cargoDeps
      ;

    buildNoDefaultFeatures = true;
    inherit cargoTestFlags;
    meta = metaFor "mcp-sandbox-gate";
  };

  meta = metaFor "mcp-sandbox";
})
