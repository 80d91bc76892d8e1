"""Lends a sandbox's list of packages to its Python. A virtual environment does not load this, and keeps its own."""

import os
import site
import sys


def lend() -> None:
    """They come after what pip has installed for the user, and before the system's."""
    system = site.getsitepackages([sys.base_prefix])
    place = next((index for index, path in enumerate(sys.path) if path in system), len(sys.path))
    known = len(sys.path)
    for name in ("built", "shared", "unlisted"):
        directory = os.path.join("@HOME@", ".local/share/mcp-sandbox/python", name)
        if os.path.isdir(directory):
            site.addsitedir(directory)
    sys.path[place:] = sys.path[known:] + sys.path[place:known]


lend()
