"""Runs pip, and lets it start no program. Whatever it is told, it would build a dependency that is given by its URL."""

import runpy
import sys


def refuse(event: str, _: object) -> None:
    if event in ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.spawn", "os.system"):
        raise PermissionError("the installer builds nothing")


sys.addaudithook(refuse)
runpy.run_module("pip", run_name="__main__", alter_sys=True)
