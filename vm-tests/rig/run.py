"""Runs the NixOS tests' unchanged scripts, with nixpkgs' own driver, in Debian guests.

Each guest gets the units, users and files that its node evaluates to, at their store paths.
Run it through `enter`. The arguments name the tests; without any, all run.
"""

import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

from nix_store import BuildError, Store

RIG = Path(__file__).parent
WORK = Path("/mnt/work/run")
NIXOS = Path("/mnt/nixpkgs/nixos/lib")

# Debian's own services, which NixOS would not run, or which only slow an emulated boot.
MASKED = ["systemd-udevd", "systemd-udev-trigger", "ldconfig", "e2scrub_reap", "getty-static", "systemd-binfmt"]

BACKDOOR = """[Service]
Environment=PATH=/run/current-system/sw/bin:/usr/bin:/usr/sbin HOME=/root PAGER=
ExecStart=/bin/sh -c 'cd /tmp; exec </dev/hvc0 >/dev/hvc0 2>/dev/ttyS0; stty raw -echo; \\
  echo "Spawning backdoor root shell..."; PS1= exec bash --norc /dev/hvc0'
KillSignal=SIGHUP
"""


def boot_script(node: dict[str, Any]) -> str:
    """Does what NixOS's activation would: users, /etc and units. Then it starts systemd."""
    once = [["groupadd", "--force", "--system", group] for group in node["groups"]]
    for name, user in node["users"].items():
        settings = [
            "-g",
            user["group"],
            "-G",
            ",".join(user["extraGroups"]),
            "-d",
            user["home"],
            "-s",
            user["shell"],
            name,
        ]
        once.append(
            ["sh", "-c", f"usermod {shlex.join(settings)} 2>/dev/null || useradd --system {shlex.join(settings)}"]
        )

    def link(source: str, target: str) -> None:
        once.extend([["mkdir", "-p", os.path.dirname(target)], ["ln", "-sfT", source, target]])

    for name, file in node["etc"].items():
        if file["mode"].isdigit():
            once.append(["install", "-D", "-m", file["mode"], file["source"], f"/etc/{name}"])
        else:
            link(file["source"], f"/etc/{name}")
    once.append(["rm", "-rf", "/etc/init.d", "/usr/lib/systemd/system-generators"])
    once.append(["ln", "-sf", "/dev/null", "/etc/systemd/system/timers.target"])
    once += [["ln", "-sf", "/dev/null", f"/etc/systemd/system/{name}.service"] for name in MASKED]
    backdoor = {"backdoor.service": {"file": "/rig/backdoor.service", "wantedBy": ["multi-user.target"]}}
    for name, unit in (node["units"] | backdoor).items():
        link(unit["file"], f"/etc/systemd/system/{name}")
        for target in unit["wantedBy"]:
            link(f"../{name}", f"/etc/systemd/system/{target}.wants/{name}")
    rules = [*node["tmpfiles"], "d /var/empty 0555", "L /run/current-system - - - - /rig/system"]
    # NixOS builds nginx to keep these in /tmp.
    rules += [f"L /var/lib/nginx/{name} - - - - /tmp" for name in ("body", "proxy", "fastcgi", "uwsgi", "scgi")]
    each_boot = [["ip", "link", "set", "eth0", "up"]]
    each_boot += [
        ["ip", "address", "add", address, "dev", "eth0", *(["nodad"] * (":" in address))]
        for address in node["addresses"]
    ]
    return "\n".join([
        "#!/bin/sh -e",
        "export PATH=/usr/bin:/usr/sbin",
        "if [ ! -e /rig/activated ]; then",
        *map(shlex.join, once),
        f"echo {node['name']} >/etc/hostname; systemd-machine-id-setup",
        shlex.join(["printf", "%s\\n", *rules]) + " >/etc/tmpfiles.d/nixos.conf",
        "touch /rig/activated; sync; fi",
        "modprobe virtio_net; modprobe virtio_console",
        *map(shlex.join, each_boot),
        "exec /usr/lib/systemd/systemd",
    ])  # fmt: skip


def prepare_guest(store: Store, node: dict[str, Any], number: int, directory: Path) -> Path:
    """Packs the node as a second disk, and answers the script that starts it."""
    name = node["name"]
    store.join(directory / name / "sw", node["packages"])
    with tarfile.open(directory / f"{name}.tar", "w") as archive:
        for path in store.closure(json.dumps(node)):
            archive.add(path)
        archive.add(directory / name, "rig/system")
        for file, text, mode in [("boot", boot_script(node), 0o755), ("backdoor.service", BACKDOOR, 0o644)]:
            member = tarfile.TarInfo(f"rig/{file}")
            member.size, member.mode = len(text.encode()), mode
            archive.addfile(member, io.BytesIO(text.encode()))
    script = directory / f"run-{name}-vm"
    script.write_text(f"""#!/bin/sh -e
[ -e disk.qcow2 ] || qemu-img create -q -f qcow2 -F raw -b /mnt/disk.img disk.qcow2
exec qemu-system-x86_64 -name {name} -accel tcg -cpu Nehalem -m {node["memory"]} \\
  -kernel /vmlinuz -initrd /initrd.img \\
  -append 'root=/dev/vda rw init=/usr/sbin/rig-init console=ttyS0 quiet panic=1 net.ifnames=0 mitigations=off systemd.journald.forward_to_console=1' \\
  -drive file=disk.qcow2,if=virtio -drive file={directory}/{name}.tar,format=raw,if=virtio,readonly=on \\
  -netdev vde,id=lan,sock="$QEMU_VDE_SOCKET_1" -device virtio-net-pci,netdev=lan,mac=52:54:00:12:01:0{number} "$@"
""")
    script.chmod(0o755)
    return script


def lint(script: str, names: list[str], directory: Path) -> None:
    """The two checks that NixOS applies before it runs a test."""
    hints = "".join(f"{name} = create_fake_qemu_machine()\n" for name in names)
    typed = directory / "typed.py"
    typed.write_text((NIXOS / "test-script-prepend.py").read_text() + hints + script)
    search = [f"--extra-search-path={path}" for path in (NIXOS / "test-driver/src", "/usr/lib/python3/dist-packages")]
    subprocess.run(["ty", "check", *search, typed], check=True, cwd=directory)
    subprocess.run(["ruff", "check", "--isolated", "--select", "F", typed], check=True, cwd=directory)


def run_test(store: Store, name: str, test: dict[str, Any]) -> bool:
    directory = WORK / name
    directory.mkdir(parents=True)
    lint(test["script"], [node["name"] for node in test["nodes"]], directory)
    (directory / "script.py").write_text(test["script"])
    machines = {
        node["name"]: {"name": node["name"], "start_script": str(prepare_guest(store, node, number, directory))}
        for number, node in enumerate(test["nodes"], 1)
    }
    config = {"vms": machines, "containers": {}, "vlans": [1], "global_timeout": 1200, "enable_ssh_backdoor": False}
    (directory / "driver.json").write_text(json.dumps(config | {"test_script": str(directory / "script.py")}))
    env = os.environ | {"PYTHONPATH": str(NIXOS / "test-driver/src"), "XDG_RUNTIME_DIR": str(directory / "state")}
    driver = [sys.executable, "-c", "import test_driver; test_driver.main()", "--config", "driver.json"]
    done = subprocess.run(driver, env=env, cwd=directory, stdin=subprocess.DEVNULL, check=False)
    shutil.rmtree(directory, ignore_errors=True)
    return done.returncode == 0


def is_rejected(store: Store, case: dict[str, str]) -> bool:
    try:
        store.closure(case["file"])
    except BuildError as error:
        return case["message"] in str(error)
    return False


def main(wanted: list[str]) -> int:
    shutil.rmtree(WORK, ignore_errors=True)
    flags = os.environ["FLAKE_FLAGS"].split()
    evaluate = ["nix", "eval", "--json", *flags, ".#checks.x86_64-linux", "--apply", (RIG / "nodes.nix").read_text()]
    evaluated = json.loads(subprocess.check_output(evaluate))
    store = Store(evaluated["derivations"])
    results = {f"rejected {case['file'][44:]}": is_rejected(store, case) for case in evaluated["rejected"]}
    results |= {name: run_test(store, name, evaluated["tests"][name]) for name in wanted or evaluated["tests"]}
    for name, passed in results.items():
        print(f"{'ok' if passed else 'FAILED'}: {name}")
    failed = list(results.values()).count(False)
    print(f"VM: {len(results) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
