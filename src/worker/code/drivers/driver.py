"""Runs one program, or with an argument the cells of a session. `../driver.rs` has the protocol."""

from __future__ import annotations

import ast
import binascii
import builtins
import contextlib
import functools
import importlib
import importlib.machinery
import json
import linecache
import os
import re
import signal
import site
import sys
import types
import weakref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

CONTROL = 3
MAX_VALUE = 6000
MAX_CHARTS = 20
ALLOW_AWAIT = getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0)
IS_COROUTINE = 0x80


class Charts:
    """Saves what the code shows, as files that the worker finds by their names."""

    def __init__(self) -> None:
        self.prefix = ""
        self.count = 0
        self.saved: weakref.WeakSet[Any] = weakref.WeakSet()

    def begin(self, prefix: str) -> None:
        self.prefix, self.count = prefix, 0

    def save(self, write: Callable[[str], object]) -> None:
        self.count += 1
        if self.count > MAX_CHARTS:
            print(f"[Chart {self.count} is not shown: a call has {MAX_CHARTS} at most.]", file=sys.stderr)
            return
        os.makedirs(os.path.dirname(self.prefix), exist_ok=True)
        write(f"{self.prefix}{self.count}.png")

    def show_figure(self, figure: Any) -> None:
        self.save(lambda path: figure.savefig(path, format="png", bbox_inches="tight"))
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(figure)

    def show_all_figures(self, *_: object, **__: object) -> None:
        pyplot = sys.modules["matplotlib.pyplot"]
        for number in pyplot.get_fignums():
            self.show_figure(pyplot.figure(number))

    def show(self, value: Any) -> bool:
        """Says whether the value is a picture, or a part of a chart, as what `plot` returns is."""
        figure = figure_of(value)
        if figure is not None:
            self.show_figure(figure)
            return True
        picture = getattr(type(value), "_repr_png_", None)
        data = picture(value) if picture else None
        data = data[0] if isinstance(data, tuple) else data
        if data:
            self.save(lambda path: write_file(path, binascii.a2b_base64(data) if isinstance(data, str) else data))
        return bool(data)

    def close_saved_figures(self) -> None:
        """The next cell would draw onto them."""
        for figure in list(self.saved):
            if "matplotlib.pyplot" in sys.modules:
                sys.modules["matplotlib.pyplot"].close(figure)
        self.saved.clear()

    def adapt_pyplot(self, pyplot: Any) -> None:
        savefig = pyplot.Figure.savefig

        @functools.wraps(savefig)
        def save_and_remember(figure: Any, *positional: object, **named: object) -> object:
            self.saved.add(figure)
            return savefig(figure, *positional, **named)

        pyplot.show = lambda *_, **__: self.show_all_figures()
        pyplot.Figure.show = lambda figure, *_, **__: self.show_figure(figure)
        pyplot.Figure.savefig = save_and_remember


class Adapters:
    """As a finder of modules, it replaces the functions that would open a window or speak to Jupyter."""

    def __init__(self, charts: Charts, display: Callable[..., None]) -> None:
        plotly = "[plotly's figures are not shown. Save one with write_html, and open or share that file.]"
        self.by_module: dict[str, Callable[[Any], None]] = {
            "matplotlib.pyplot": charts.adapt_pyplot,
            "PIL.Image": lambda module: setattr(module.Image, "show", lambda image, *_, **__: display(image)),
            "IPython.core.display_functions": lambda module: setattr(module, "display", display),
            "plotly.basedatatypes": lambda module: setattr(
                module.BaseFigure, "show", lambda *_, **__: print(plotly, file=sys.stderr)
            ),
        }

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in self.by_module else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module: types.ModuleType) -> None:
            execute(module)
            self.by_module[name](module)

        spec.loader.exec_module = execute_and_adapt
        return spec


def figure_of(value: Any) -> Any:
    if "matplotlib.figure" not in sys.modules:
        return None
    parts = [value]
    if isinstance(value, (list, tuple)):
        parts = value[:3]
    elif type(value).__name__ == "ndarray" and value.dtype == object:
        parts = value.flat[:1]
    for part in parts:
        if type(part).__name__ == "BarContainer" and len(part):
            part = part[0]
        if type(part).__module__.split(".")[0] in ("matplotlib", "mpl_toolkits", "seaborn"):
            figure = getattr(part, "figure", None)
            if isinstance(figure, sys.modules["matplotlib.figure"].Figure):
                return figure
    return None


def write_file(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)


class Interpreter:
    def __init__(self) -> None:
        self.main = types.ModuleType("__main__")
        self.charts = Charts()
        self.loop: Any = None
        self.variables: dict[str, str] = {}
        self.packages: dict[str, Any] = {"directories": [], "version": None}
        self.pid = os.getpid()
        self.is_in_cell = False
        # Its functions would lose their globals with it.
        self.driver = sys.modules["__main__"]
        sys.modules["__main__"] = self.main
        self.main.__dict__["__builtins__"] = builtins
        sys.path[0] = os.getcwd()
        finder: Any = Adapters(self.charts, self.display)
        sys.meta_path.insert(0, finder)
        builtins.__dict__["display"] = self.display

    def display(self, *values: object, **_: object) -> None:
        for value in values:
            text = self.describe(value)
            if text is not None:
                print(text)

    def describe(self, value: object) -> str | None:
        if value is None or self.charts.show(value):
            return None
        pandas: Any = sys.modules.get("pandas")
        if not hasattr(pandas, "option_context"):
            return repr(value)
        # Without a terminal, pandas would leave out most columns.
        columns = pandas.get_option("display.max_columns")
        with pandas.option_context("display.max_columns", 40 if columns == 0 else columns, "display.width", 200):
            return repr(value)

    def prepare(self, cell: dict[str, Any]) -> None:
        self.charts.begin(cell["charts"])
        for name in self.variables:
            os.environ.pop(name, None)
        self.variables = cell["env"]
        os.environ.update(self.variables)
        if cell["packages"]["version"] != self.packages["version"]:
            self.packages = cell["packages"]
            for directory in reversed(self.packages["directories"]):
                if directory in sys.path:
                    sys.path.remove(directory)
                sys.path.insert(1, directory)
                sys.path_importer_cache.pop(directory, None)
                site.addsitedir(directory)
        importlib.invalidate_caches()

    def run(self, code: str, name: str) -> str | None:
        """Returns the last expression's value. As in a notebook, a semicolon after it withholds that."""
        tree: Any = parse(code, name)
        has_value = tree.body and isinstance(tree.body[-1], ast.Expr) and not code.rstrip().endswith(";")
        parts = [(ast.Expression(tree.body.pop().value), "eval")] if has_value else []
        compiled = [
            compile(part, name, mode, ALLOW_AWAIT, dont_inherit=True) for part, mode in [(tree, "exec"), *parts]
        ]
        value = None
        for part in compiled:
            value = eval(part, self.main.__dict__)
            if part.co_flags & IS_COROUTINE:
                value = self.wait_for(value)
        try:
            text = self.describe(value)
        except Exception as error:
            text = f"<{type(value).__name__}, which cannot be shown: {error!r}>"
        return text and text[: MAX_VALUE + 1].encode(errors="replace").decode()

    def wait_for(self, coroutine: Any) -> object:
        import asyncio

        self.loop = self.loop or asyncio.new_event_loop()
        task = self.loop.create_task(coroutine)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()

    def reply(self, exit_code: int, **more: object) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        # The code may have forked, or closed the descriptor.
        if os.getpid() == self.pid:
            with contextlib.suppress(OSError):
                os.write(CONTROL, json.dumps({"exit_code": exit_code, **more}).encode() + b"\n")

    def run_program(self, cell: dict[str, Any]) -> None:
        file = cell["file"] + ".py"
        write_file(file, cell["code"].encode())
        self.main.__file__ = sys.argv[0] = file
        self.prepare(cell)
        try:
            self.reply(0, value=self.run(cell["code"], file))
        except Exception as error:
            trace = own_frames(error, file)
            sys.excepthook(type(error), error.with_traceback(trace), trace)
            sys.exit(1)

    def run_cell(self, cell: dict[str, Any], number: int) -> None:
        name, code = f"<cell {number}>", cell["code"]
        linecache.cache[name] = (len(code), None, (code + "\n").splitlines(keepends=True), name)
        self.charts.close_saved_figures()
        self.prepare(cell)
        try:
            try:
                self.is_in_cell = True
                value = self.run(code, name)
            finally:
                self.is_in_cell = False
        except SystemExit as end:
            if not isinstance(end.code, (int, type(None))):
                print(end.code, file=sys.stderr)
            self.reply(end.code % 256 if isinstance(end.code, int) else int(end.code is not None))
        except BaseException as error:
            import traceback

            lines = traceback.format_exception(type(error), error, own_frames(error, name))
            sys.stderr.write("".join(line for line in lines if f'File "{__file__}"' not in line))
            self.reply(1, was_interrupted=isinstance(error, KeyboardInterrupt))
        else:
            self.reply(0, value=value)
        if os.getpid() != self.pid:
            os._exit(0)

    def interrupt(self, *_: object) -> None:
        if self.is_in_cell:
            raise KeyboardInterrupt


def parse(code: str, name: str) -> object:
    try:
        return compile(code, name, "exec", ast.PyCF_ONLY_AST | ALLOW_AWAIT, dont_inherit=True)
    except SyntaxError as error:
        line = (error.text or "").strip()
        without = re.sub(r"(?m)^( *)%matplotlib.*", r"\1pass", code)
        if line.startswith("%matplotlib") and without != code:
            return parse(without, name)
        if line.startswith(("!", "%")):
            error.msg += ". This is plain Python, without IPython's ! and % commands"
        raise


def own_frames(error: BaseException, name: str) -> types.TracebackType | None:
    """The traceback from the code's first frame on."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename != name:
        trace = trace.tb_next
    return trace


def main() -> None:
    os.set_inheritable(CONTROL, False)
    os.close(CONTROL + 1)
    interpreter = Interpreter()
    with open(CONTROL, "rb", closefd=False) as cells:
        if len(sys.argv) == 1:
            interpreter.run_program(json.loads(cells.readline()))
            return
        sys.argv[:] = [""]
        signal.signal(signal.SIGINT, interpreter.interrupt)
        for number, line in enumerate(cells, 1):
            interpreter.run_cell(json.loads(line), number)


main()
