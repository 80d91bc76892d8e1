# The host's own rules for logins must let the gate's account in, and let a deploy outlive its session.
{
  config,
  lib,
  pkgs,
  ...
}:
let
  common = import ./common.nix { inherit lib pkgs; };
  account = "mcp-gate";
  groups = common.groupsOf config account;

  sshd = config.services.openssh.settings;
  matches =
    names: pattern:
    let
      regex = lib.replaceStrings [ "\\*" "\\?" ] [ ".*" "." ] (lib.escapeRegex pattern);
    in
    lib.any (name: builtins.match regex name != null) names;

  # An entry can be USER@HOST, and the sandbox's address is not known here. So only a sure refusal counts.
  allows =
    setting: names:
    let
      patterns = map (entry: lib.head (lib.splitString "@" entry)) (common.words sshd.${setting});
    in
    {
      assertion = patterns == [ ] || lib.any (matches names) patterns;
      message = ''services.openssh.settings.${setting} keeps the gate out. Add "${account}" to it.'';
    };
  spares =
    setting: names:
    let
      denying = lib.filter (entry: matches names (lib.removeSuffix "@*" entry)) (
        common.words sshd.${setting}
      );
    in
    {
      assertion = denying == [ ];
      message = "services.openssh.settings.${setting} keeps the gate out. Remove or narrow: ${toString denying}";
    };

  logind = config.services.logind.settings.Login;
  killOnly = common.words (logind.KillOnlyUsers or [ ]);
  killedAtLogout = if killOnly == [ ] then logind.KillUserProcesses else lib.elem account killOnly;
in
{
  config = lib.mkIf config.services.mcp-sandbox.gate.enable {
    assertions = [
      (allows "AllowUsers" [ account ])
      (allows "AllowGroups" groups)
      (spares "DenyUsers" [ account ])
      (spares "DenyGroups" groups)
      {
        assertion = killedAtLogout -> lib.elem account (common.words logind.KillExcludeUsers);
        message = ''
          logind would kill each deploy when its SSH session ends.
          Add "${account}" to services.logind.settings.Login.KillExcludeUsers.
        '';
      }
    ];

    # logind spares root only while this is unset.
    services.logind.settings.Login.KillExcludeUsers = lib.mkDefault "root ${account}";
  };
}
