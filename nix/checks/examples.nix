# Every Nix snippet of the manual is a file in docs/examples, and each evaluates to a whole system.
{
  pkgs,
  self,
  evaluate,
  verdict,
}:
let
  inherit (pkgs) lib;

  examples = lib.filter (lib.hasSuffix ".nix") (
    lib.filesystem.listFilesRecursive ../../docs/examples
  );
  pages = [
    ../../README.md
  ]
  ++ lib.filter (file: lib.hasSuffix ".md" (baseNameOf file)) (
    lib.filesystem.listFilesRecursive ../../docs
  );
  snippetsOf =
    page:
    map (rest: lib.head (lib.splitString "```" rest)) (
      lib.tail (lib.splitString "```nix\n" (builtins.readFile page))
    );
  unknown =
    page:
    map (snippet: "This snippet of ${baseNameOf page} is no file in docs/examples:\n${snippet}") (
      lib.subtractLists (map builtins.readFile examples) (snippetsOf page)
    );

  flake = (import ../../docs/examples/flake.nix).outputs {
    mcp-sandbox = self;
    nixpkgs.lib = lib // {
      # `evaluate` stands in for the host's existing configuration.
      nixosSystem = { modules }: evaluate { imports = lib.filter builtins.pathExists modules; };
    };
  };
  others = lib.filter (
    file: !(flake.nixosConfigurations // { flake = null; }) ? ${nameOf file}
  ) examples;
  nameOf = file: lib.removeSuffix ".nix" (baseNameOf file);
  systems =
    flake.nixosConfigurations
    // lib.genAttrs' others (file: lib.nameValuePair (nameOf file) (evaluate file));

  production = systems.production.config;
  hasServer =
    production.systemd.services ? mcp-sandbox
    || lib.elem production.services.mcp-sandbox.package.outPath (
      map toString production.environment.systemPackages
    );
in
verdict "examples" (
  builtins.deepSeq (lib.mapAttrs (_: system: system.config.system.build.toplevel.drvPath) systems) (
    lib.concatMap unknown pages
  )
  ++ lib.optional (
    hasServer || production.environment.etc ? "mcp-sandbox/tools"
  ) "The production role brings the sandbox's programs"
)
