"""Fills /nix/store without a binary cache.

A generated file is made by running its real build command. A package is replaced by what the table
names. Anything else is an error.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import tomllib
from pathlib import Path
from typing import Any

STORE_PATH = re.compile(r"/nix/store/[a-z0-9]{32}-[A-Za-z0-9+._?=-]+")
WRAPPER_HOOK = Path("/mnt/nixpkgs/pkgs/by-name/ma/makeBinaryWrapper/make-binary-wrapper.sh")
OUT_PLACEHOLDER = "/1rz4g4znpzjwh1xymhjpm42vipw92pr73vdgl6xs1hycac8kf2n9"
TABLE: dict[str, dict[str, Any]] = tomllib.loads((Path(__file__).parent / "packages.toml").read_text())


class BuildError(Exception):
    pass


class Store:
    def __init__(self, derivations: list[str]) -> None:
        shown = subprocess.check_output(["nix", "derivation", "show", "--recursive", *derivations])
        self.makers: dict[str, dict[str, Any]] = {
            output["path"]: derivation
            for derivation in json.loads(shown).values()
            for output in derivation["outputs"].values()
        }
        self.references: dict[str, set[str]] = {}

    def closure(self, text: str) -> set[str]:
        """Makes every store path that `text` names, and returns them with all that they refer to."""
        found: set[str] = set()
        waiting = set(STORE_PATH.findall(text))
        while waiting:
            path = waiting.pop()
            found.add(path)
            if path not in self.references:
                self.references[path] = self.make(Path(path))
            waiting |= self.references[path] - found
        return found

    def make(self, path: Path) -> set[str]:
        if str(path) not in self.makers:
            if not path.exists():
                raise BuildError(f"{path} is neither a source nor the output of a known derivation")
            return set(subprocess.check_output(["nix-store", "--query", "--references", path], text=True).split())
        derivation = self.makers[str(path)]
        env = derivation["env"]
        attributes = json.loads(env["__json"]) if "__json" in env else env
        package = re.sub(r"-\d.*", "", derivation["name"])
        subprocess.run(["rm", "-rf", path], check=True)
        is_python_environment = package == "python3" and "chosenOutputs" in attributes
        # A script can have the name of the package that it wraps.
        entry = None if is_python_environment or "text" in attributes else TABLE.get(package)
        if entry:
            stand_in(path, entry)
        elif "chosenOutputs" in attributes:
            self.join(path, [each for chosen in attributes["chosenOutputs"] for each in chosen["paths"]])
            if is_python_environment:
                wrap_programs(path, attributes["postBuild"])
        elif "buildCommand" in attributes and "src" not in attributes:
            self.build(path, attributes)
        else:
            raise BuildError(f"{path} is not mapped. Add [{package}] to vm-tests/rig/packages.toml.")
        files = [path, *path.rglob("*")] if path.is_dir() else [path]
        texts = [os.readlink(file) for file in files if file.is_symlink()]
        texts += [
            file.read_text(errors="replace") for file in files if not entry and not file.is_symlink() and file.is_file()
        ]
        return set(STORE_PATH.findall("\n".join(texts)))

    def join(self, path: Path, packages: list[str]) -> None:
        """Links the programs of `packages` into one directory. The first of a name wins."""
        self.closure(" ".join(packages))
        (path / "bin").mkdir(parents=True)
        for package in packages:
            for program in Path(package).glob("bin/*"):
                if not (path / "bin" / program.name).is_symlink():
                    (path / "bin" / program.name).symlink_to(program)

    def build(self, path: Path, attributes: dict[str, Any]) -> None:
        inputs = {name: value for name, value in attributes.items() if name not in ("builder", "stdenv", "out")}
        self.closure(json.dumps(inputs))
        with tempfile.TemporaryDirectory() as directory:
            env = {name: value for name, value in (inputs | inputs.get("env", {})).items() if isinstance(value, str)}
            files = {f"{name}Path": env[name] for name in env.get("passAsFile", "").split()}
            for name, content in (files | {"NIX_ATTRS_JSON_FILE": json.dumps(attributes)}).items():
                env[name] = f"{directory}/.{name}"
                Path(env[name]).write_text(content)
            tools = STORE_PATH.findall(str(attributes.get("nativeBuildInputs", "")))
            env |= {"out": str(path), "PATH": ":".join([f"{tool}/bin" for tool in tools] + ["/usr/bin"])}
            script = "runHook() { :; }\n" + attributes["buildCommand"]
            done = subprocess.run(
                ["bash", "-ec", script], env=env, cwd=directory, capture_output=True, text=True, check=False
            )
        if done.returncode != 0:
            raise BuildError(f"{path} failed to build:\n{done.stdout}{done.stderr}")


def wrap_programs(path: Path, script: str) -> None:
    """Runs a Python environment's own script, with nixpkgs' makeBinaryWrapper."""
    hook = WRAPPER_HOOK.read_text().replace("@cc@", "gcc")
    script = script.replace(OUT_PLACEHOLDER, str(path))
    # stdenv, too, allows unset variables again once it has read the hooks.
    subprocess.run(["bash", "-ec", f"{hook}\nset +u\n{script}"], env=os.environ | {"out": str(path)}, check=True)


def stand_in(path: Path, entry: dict[str, Any]) -> None:
    (path / "bin").mkdir(parents=True)
    installed = (
        subprocess.check_output(["dpkg", "--listfiles", *entry["debian"]], text=True) if "debian" in entry else ""
    )
    links = {f"bin/{Path(file).name}": file for file in installed.splitlines() if re.fullmatch(r"/usr/s?bin/.+", file)}
    for name, target in (links | entry.get("links", {})).items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).symlink_to(target)
    if program := entry.get("cargo"):
        # After `build-package`, it is a link to Nix's output.
        shutil.copy(f"/mnt/programs/{program}", path / "bin", follow_symlinks=False)
    for name, command in entry.get("scripts", {}).items():
        (path / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (path / "bin" / name).chmod(0o755)
