# What every test machine has.
{ lib, pkgs, ... }:
{
  environment.systemPackages = [ pkgs.curl ];
  # The test framework's default would panic when a cgroup reaches its limit.
  boot.kernel.sysctl."vm.panic_on_oom" = lib.mkForce 0;
  virtualisation.memorySize = 1536;
}
