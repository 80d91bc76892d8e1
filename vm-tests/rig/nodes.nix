# From the flake's checks, picks what the guests need: all that a node has and a blank node has not.
checks:
let
  tests = lib.filterAttrs (name: _: lib.hasPrefix "vm-" name) checks;
  pkgs = checks.vm-minimal.config.hostPkgs;
  inherit (pkgs) lib;
  inherit
    ((pkgs.testers.runNixOSTest {
      name = "blank";
      nodes.blank = { };
      testScript = "";
    }).nodes
    )
    blank
    ;

  # Debian's own stand in for these, or the guests do without.
  debianUnits = "(dbus|polkit|nscd|firewall|logrotate|network-|systemd-|mandb|suid-sgid).*|.*[.]target";
  debianFiles = "(pam[.]d|fonts|dbus-1|systemd|tmpfiles[.]d|udev)(/.*)?|polkit-1/polkitd.conf|profile|set-environment|hostname|terminfo|man_db.conf|logrotate.*|pam/environment|sudoers";
  # Every NixOS host has these, and they matter to the module.
  always = [
    "ssh/ssh_config"
    "systemd/logind.conf"
  ];

  added =
    ignored: content: get: node:
    lib.filterAttrs (
      name: item:
      item.enable
      && (
        lib.elem name always
        ||
          builtins.match ignored name == null
          && (!(get blank) ? ${name} || content item != content (get blank).${name})
      )
    ) (get node);

  describe = node: {
    name = node.networking.hostName;
    memory = node.virtualisation.memorySize;
    specialisations = lib.mapAttrs (_: each: describe each.configuration) node.specialisation;
    addresses = map (each: "${each.address}/${toString each.prefixLength}") (
      with node.networking.interfaces.eth1; ipv4.addresses ++ ipv6.addresses
    );
    units = lib.mapAttrs (name: unit: {
      file = "${unit.unit}/${name}";
      inherit (unit) wantedBy;
    }) (added debianUnits (unit: unit.text) (config: config.systemd.units) node);
    etc = lib.mapAttrs (_: file: {
      source = "${file.source}";
      inherit (file) mode;
    }) (added debianFiles (file: "${file.source}") (config: config.environment.etc) node);
    # nix-ld's rule would replace the loader that Debian's own programs need.
    tmpfiles = lib.filter (rule: !lib.hasInfix "nix-ld" rule) (
      lib.subtractLists blank.systemd.tmpfiles.rules node.systemd.tmpfiles.rules
    );
    packages = lib.subtractLists (map toString blank.environment.systemPackages) (
      map toString node.environment.systemPackages
    );
    groups = lib.attrNames (removeAttrs node.users.groups (lib.attrNames blank.users.groups));
    users = lib.mapAttrs (_: user: {
      inherit (user) group extraGroups home;
      shell = if lib.isDerivation user.shell then "${user.shell}${user.shell.shellPath}" else user.shell;
    }) (removeAttrs node.users.users (lib.attrNames blank.users.users));
  };

  result = {
    tests = lib.mapAttrs (_: test: {
      script = test.config.testScriptString;
      nodes = map describe (lib.attrValues test.nodes);
    }) tests;
    rejected = map (case: {
      file = "${case.file}";
      inherit (case) message;
    }) checks.rejected-settings.cases;
  };
in
result
// {
  derivations = lib.filter (lib.hasSuffix ".drv") (
    lib.attrNames (builtins.getContext (builtins.toJSON result))
  );
}
