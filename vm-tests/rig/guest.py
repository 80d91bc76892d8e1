"""Makes a guest's second disk and the script that starts it: for a NixOS node, or for plain Debian."""

import json
import os
import shlex
import shutil
import tarfile
from pathlib import Path
from typing import Any

from nix_store import Store

# Debian's own services, which NixOS would not run, or which only slow an emulated boot.
MASKED = ["systemd-udevd", "systemd-udev-trigger", "ldconfig", "e2scrub_reap", "getty-static", "systemd-binfmt"]

BACKDOOR = """[Service]
Environment=PATH=/run/current-system/sw/bin:/usr/bin:/usr/sbin HOME=/root PAGER=
ExecStart=/bin/sh -c 'cd /tmp; exec </dev/hvc0 >/dev/hvc0 2>/dev/ttyS0; stty raw -echo; \\
  echo "Spawning backdoor root shell..."; PS1= exec bash --norc /dev/hvc0'
KillSignal=SIGHUP
"""

SWITCH = """#!/bin/sh
export OUT={system} TOPLEVEL={system} SYSTEMD=/usr DISTRO_ID=debian PRE_SWITCH_CHECK=true INSTALL_BOOTLOADER=false
exec /rig/switch-to-configuration "$@"
"""


def write_program(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def link_units(node: dict[str, Any], directory: Path) -> None:
    units = node["units"] | {
        "backdoor.service": {"file": "/rig/backdoor.service", "wantedBy": ["multi-user.target"]},
        "dbus.service": {"file": "/usr/lib/systemd/system/dbus-broker.service", "wantedBy": []},
        # A switch restarts the first, and starts what the second wants.
        "sysinit-reactivation.target": {"file": "/rig/sysinit-reactivation.target", "wantedBy": []},
        "sockets.target": {"file": "/rig/sockets.target", "wantedBy": []},
    }
    links = {name: "/dev/null" for name in ["timers.target", *(f"{name}.service" for name in MASKED)]}
    for name, unit in units.items():
        links[name] = unit["file"]
        links |= {f"{target}.wants/{name}": f"../{name}" for target in unit["wantedBy"]}
    for name, target in links.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).symlink_to(target)


def activation_script(node: dict[str, Any], system: str) -> str:
    """Does what NixOS's activation would: users, /etc and units."""
    commands = [["groupadd", "--force", "--system", group] for group in node["groups"]]
    for name, user in node["users"].items():
        groups = ",".join(user["extraGroups"])
        settings = shlex.join(["-g", user["group"], "-G", groups, "-d", user["home"], "-s", user["shell"], name])
        commands.append(["sh", "-c", f"usermod {settings} 2>/dev/null || useradd --system {settings}"])
    for name, file in node["etc"].items():
        if file["mode"].isdigit():
            commands.append(["install", "-D", "-m", file["mode"], file["source"], f"/etc/{name}"])
        else:
            commands.append(["mkdir", "-p", os.path.dirname(f"/etc/{name}")])
            commands.append(["ln", "-sfT", file["source"], f"/etc/{name}"])
    commands.append(["rm", "-rf", "/etc/systemd/system"])
    commands.append(["cp", "-a", f"{system}/etc/systemd/system", "/etc/systemd/system"])
    commands.append(["ln", "-sfT", system, "/run/current-system"])
    return "\n".join(["#!/bin/sh -e", "export PATH=/usr/bin:/usr/sbin", *map(shlex.join, commands)])


def make_system(store: Store, node: dict[str, Any], root: Path, system: str) -> None:
    """Makes what a switch needs of a system's top level. The guest has it at the path `system`."""
    directory = root / system.lstrip("/")
    store.join(directory / "sw", node["packages"])
    link_units(node, directory / "etc/systemd/system")
    (directory / "init-interface-version").write_text("systemd")
    (directory / "etc/systemd/system.conf").symlink_to("/etc/systemd/system.conf")
    write_program(directory / "activate", activation_script(node, system))
    write_program(directory / "bin/switch-to-configuration", SWITCH.format(system=system))
    for name, specialisation in node["specialisations"].items():
        make_system(store, specialisation, root, f"{system}/specialisation/{name}")


def boot_script(node: dict[str, Any]) -> str:
    """Activates the system on the first boot, and starts systemd."""
    rules = [*node["tmpfiles"], "d /var/empty 0555"]
    rules += [f"L /run/{name}-system - - - - /rig/system" for name in ("current", "booted")]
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
        "/rig/system/activate",
        "rm -rf /etc/init.d /usr/lib/systemd/system-generators",
        f"echo {node['name']} >/etc/hostname; systemd-machine-id-setup",
        shlex.join(["printf", "%s\\n", *rules]) + " >/etc/tmpfiles.d/nixos.conf",
        "touch /rig/activated; sync; fi",
        "modprobe virtio_net; modprobe virtio_console",
        *map(shlex.join, each_boot),
        "exec /usr/lib/systemd/systemd",
    ])  # fmt: skip


def prepare(store: Store, node: dict[str, Any], number: int, directory: Path) -> Path:
    """Packs the node as a second disk, and returns the script that starts it."""
    name = node["name"]
    root = directory / name
    make_system(store, node, root, "/rig/system")
    write_program(root / "rig/boot", boot_script(node))
    (root / "rig/backdoor.service").write_text(BACKDOOR)
    for target in ("sysinit-reactivation", "sockets"):
        (root / f"rig/{target}.target").write_text(f"[Unit]\nDescription={target}\n")
    if node["specialisations"]:
        shutil.copy("/mnt/switch/switch-to-configuration", root / "rig")
    with tarfile.open(directory / f"{name}.tar", "w") as archive:
        for path in store.closure(json.dumps(node)):
            archive.add(path)
        archive.add(root / "rig", "rig")
    return start_script(name, node["memory"], number, directory)


def prepare_plain(name: str, number: int, hosts: list[str], directory: Path) -> Path:
    """Debian with its own units and sshd, the project's programs in /rig/programs, and nothing else."""
    root = directory / name
    masked = [f"/etc/systemd/system/{unit}" for unit in ["timers.target", *(f"{name}.service" for name in MASKED)]]
    masked.append("/etc/systemd/system/serial-getty@.service")
    boot = [
        "#!/bin/sh -e",
        "export PATH=/usr/bin:/usr/sbin",
        "tar --extract --keep-directory-symlink --file /usr/lib/rig-stock.tar --directory /",
        "rm -rf /etc/init.d /etc/systemd/system/*/nginx.service",
        *(f"ln -sf /dev/null {unit}" for unit in masked),
        "cp /rig/backdoor.service /etc/systemd/system",
        "sed -i 's|PATH=[^:]*|PATH=/usr/local/bin|' /etc/systemd/system/backdoor.service",
        "ln -s ../backdoor.service /etc/systemd/system/multi-user.target.wants",
        f"echo {name} >/etc/hostname; systemd-machine-id-setup",
        shlex.join(["printf", "%s\\n", "127.0.0.1 localhost", *hosts]) + " >/etc/hosts",
        "modprobe virtio_net; modprobe virtio_console",
        f"ip link set eth0 up; ip address add 192.168.1.{number}/24 dev eth0",
        "exec /usr/lib/systemd/systemd",
    ]
    write_program(root / "rig/boot", "\n".join(boot))
    (root / "rig/backdoor.service").write_text(BACKDOOR)
    with tarfile.open(directory / f"{name}.tar", "w", dereference=True) as archive:
        archive.add(root / "rig", "rig")
        for program in ["mcp-sandbox", "mcp-sandbox-gate"]:
            archive.add(f"/mnt/programs/{program}", f"rig/programs/{program}")
    return start_script(name, 1024, number, directory)


def start_script(name: str, memory: int, number: int, directory: Path) -> Path:
    script = directory / f"run-{name}-vm"
    write_program(
        script,
        f"""#!/bin/sh -e
[ -e disk.qcow2 ] || qemu-img create -q -f qcow2 -F raw -b /mnt/disk.img disk.qcow2
exec qemu-system-x86_64 -name {name} -accel tcg -cpu Nehalem -m {memory} \\
  -kernel /vmlinuz -initrd /initrd.img \\
  -append 'root=/dev/vda rw init=/usr/sbin/rig-init console=ttyS0 quiet panic=1 net.ifnames=0 mitigations=off systemd.journald.forward_to_console=1' \\
  -drive file=disk.qcow2,if=virtio -drive file={directory}/{name}.tar,format=raw,if=virtio,readonly=on \\
  -netdev vde,id=lan,sock="$QEMU_VDE_SOCKET_1" -device virtio-net-pci,netdev=lan,mac=52:54:00:12:01:0{number} "$@"
""",
    )
    return script
