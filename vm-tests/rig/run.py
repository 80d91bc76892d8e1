"""Runs the NixOS tests' unchanged scripts, with nixpkgs' own driver, in Debian guests.

Each guest gets the units, users and files that its node evaluates to, at their store paths.
The test `debian` has no nodes: it follows the manual in guests that are plain Debian.
Run it through `enter`. The arguments name the tests; without any, all run.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import guest
from nix_store import BuildError, Store

RIG = Path(__file__).parent
WORK = Path("/mnt/work/run")
NIXOS = Path("/mnt/nixpkgs/nixos/lib")


def lint(script: str, names: list[str], directory: Path) -> None:
    """The two checks that NixOS applies before it runs a test."""
    hints = "".join(f"{name} = create_fake_qemu_machine()\n" for name in names)
    typed = directory / "typed.py"
    typed.write_text((NIXOS / "test-script-prepend.py").read_text() + hints + script)
    search = [f"--extra-search-path={path}" for path in (NIXOS / "test-driver/src", "/usr/lib/python3/dist-packages")]
    subprocess.run(["ty", "check", *search, typed], check=True, cwd=directory)
    subprocess.run(["ruff", "check", "--isolated", "--select", "F", typed], check=True, cwd=directory)


def prepare_test(store: Store, name: str, tests: dict[str, Any]) -> None:
    directory = WORK / name
    directory.mkdir(parents=True)
    if name == "debian":
        script = (RIG.parent / "common/client.py").read_text() + (RIG.parent / "debian.py").read_text()
        hosts = ["192.168.1.1 production", "192.168.1.2 sandbox git.example.com"]
        names = ["production", "sandbox"]
        starts = [guest.prepare_plain(node, number, hosts, directory) for number, node in enumerate(names, 1)]
    else:
        script, nodes = tests[name]["script"], tests[name]["nodes"]
        names = [node["name"] for node in nodes]
        starts = [guest.prepare(store, node, number, directory) for number, node in enumerate(nodes, 1)]
    lint(script, names, directory)
    (directory / "script.py").write_text(script)
    machines = {node: {"name": node, "start_script": str(start)} for node, start in zip(names, starts, strict=True)}
    config = {"vms": machines, "containers": {}, "vlans": [1], "global_timeout": 1200, "enable_ssh_backdoor": False}
    (directory / "driver.json").write_text(json.dumps(config | {"test_script": str(directory / "script.py")}))


def run_test(name: str) -> bool:
    """Prints the test's output when it has ended, since another test runs beside it."""
    directory = WORK / name
    env = os.environ | {"PYTHONPATH": str(NIXOS / "test-driver/src"), "XDG_RUNTIME_DIR": str(directory / "state")}
    driver = [sys.executable, "-c", "import test_driver; test_driver.main()", "--config", "driver.json"]
    with (directory / "log").open("wb") as log:
        done = subprocess.run(
            driver, env=env, cwd=directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=False
        )
    print(f"== {name}\n{(directory / 'log').read_text(errors='replace')}", flush=True)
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
    tests = evaluated["tests"]
    # Programs that Nix has built are links into its store, which plain Debian has not.
    plain = [] if Path("/mnt/programs/mcp-sandbox").is_symlink() else ["debian"]
    names = wanted or [*tests, *plain]
    # An emulated guest has one core, and the guests of one test mostly wait for each other.
    with ThreadPoolExecutor(max_workers=2) as pool:
        runs = {}
        for name in names:
            prepare_test(store, name, tests)
            runs[name] = pool.submit(run_test, name)
    results |= {name: run.result() for name, run in runs.items()}
    for name, passed in results.items():
        print(f"{'ok' if passed else 'FAILED'}: {name}")
    failed = list(results.values()).count(False)
    print(f"VM: {len(results) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
