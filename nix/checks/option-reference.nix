# Generates docs/nixos-options.md from the module, and fails if the committed file differs.
{
  pkgs,
  evaluate,
  verdict,
}:
let
  inherit (pkgs) lib;
  options = lib.filter (option: option.visible && !option.internal) (
    lib.optionAttrSetToDocList (evaluate { }).options.services.mcp-sandbox
  );

  cell = text: lib.replaceStrings [ "\n" "|" ] [ " " "\\|" ] (lib.trim text);
  value =
    literal: if literal._type == "literalMD" then cell literal.text else "`${cell literal.text}`";
  row =
    option:
    "| `${lib.removePrefix "services.mcp-sandbox." option.name}` | ${
      if option ? default then value option.default else "required"
    } | ${cell option.description} Type: ${cell option.type}. |";

  text = ''
    # NixOS options

    All are under `services.mcp-sandbox`. This page is generated from the module:
    `nix eval --raw .#checks.x86_64-linux.option-reference.text >docs/nixos-options.md`

    | Option | Default | Meaning |
    |---|---|---|
    ${lib.concatMapStringsSep "\n" row options}
  '';
in
verdict "option-reference" (
  lib.optional (
    text != builtins.readFile ../../docs/nixos-options.md
  ) "docs/nixos-options.md is out of date. Its first lines say how to generate it."
)
// {
  inherit text;
}
