"""This module turns a context's values, figures and images into results. It runs in python.py's globals."""

from __future__ import annotations

import binascii
import contextlib
import io
import json
import math
import sys
import types
import warnings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from python import CHARTS_SOURCE, charts, control, encode, interpreter

MAX_LINE = 32 * 1024 * 1024
# Parsers of JSON refuse much deeper nesting.
MAX_DEPTH = 100
# A larger table would take long to convert, and then not fit in a line.
MAX_TABLE_CELLS = 2_000_000
MATPLOTLIB_BACKEND = "flashpan_inline"


class Format:
    """A `Format` is one form of a result: its field, its MIME type, and the method that gives it."""

    def __init__(self, field: str, mime: str, method: str) -> None:
        self.field = field
        self.mime = mime
        self.method = method


TEXT_FORMATS = [
    Format("text", "text/plain", ""),
    Format("html", "text/html", "_repr_html_"),
    Format("markdown", "text/markdown", "_repr_markdown_"),
    Format("svg", "image/svg+xml", "_repr_svg_"),
    Format("png", "image/png", "_repr_png_"),
    Format("jpeg", "image/jpeg", "_repr_jpeg_"),
    Format("pdf", "application/pdf", "_repr_pdf_"),
    Format("latex", "text/latex", "_repr_latex_"),
    Format("javascript", "application/javascript", "_repr_javascript_"),
]
DATA_FORMATS = [
    Format("json", "application/json", "_repr_json_"),
    Format("data", "e2b/data", "_repr_e2b_data_"),
    Format("chart", "e2b/chart", "_repr_e2b_chart_"),
]


def to_json_types(value: Any, fallback: Callable[[Any], Any] | None = None, depth: int = 0) -> Any:
    """Returns the value in JSON's own types.

    What has no such form goes to `fallback`, or raises TypeError.
    """
    if value is None or isinstance(value, (str, bool)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return value
    if depth > MAX_DEPTH:
        raise TypeError("nested too deeply")
    if isinstance(value, dict):
        return {to_json_key(key): to_json_types(item, fallback, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json_types(item, fallback, depth + 1) for item in value]
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if is_instance(value, "datetime", "date") or is_instance(value, "datetime", "time"):
        return value.isoformat()
    if is_instance(value, "numpy", "datetime64"):
        return str(value)
    if is_instance(value, "numpy", "ndarray") or is_instance(value, "numpy", "generic"):
        return to_json_types(value.tolist(), fallback, depth + 1)
    if fallback is None:
        raise TypeError("not JSON")
    return fallback(value)


def to_json_key(key: object) -> str:
    """Returns a dict's key as the string that JSON needs."""
    name = to_json_types(key, str)
    return name if isinstance(name, str) else json.dumps(name)


def is_instance(value: object, module: str, name: str) -> bool:
    """Returns whether the value is an instance of `module.name`, without importing the module.

    No instance can exist before its module is loaded.
    """
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def as_text(value: object) -> str:
    """Returns bytes in base64, and anything else as `str` gives it."""
    return binascii.b2a_base64(value, newline=False).decode() if isinstance(value, bytes) else str(value)


def publish(bundle: dict[str, Any], main: bool = False) -> None:
    """Sends a result, given its forms by MIME type."""
    if not control.listening:
        return
    rest = {mime: value for mime, value in bundle.items() if value is not None}
    head = {"type": "result", "is_main_result": main}
    texts = {each.field: as_text(rest.pop(each.mime)) for each in TEXT_FORMATS if each.mime in rest}
    text = texts.get("text", "")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        texts["text"] = text[1:-1]
    data = {each.field: rest.pop(each.mime) for each in DATA_FORMATS if each.mime in rest}
    if rest:
        data["extra"] = rest
    for field in list(data):
        try:
            data[field] = to_json_types(data[field], as_text)
        except TypeError:
            del data[field]

    line = encode({**head, **texts, **data})
    if len(line) > MAX_LINE and texts and data:
        line = encode({**head, **texts})
    if len(line) > MAX_LINE:
        line = encode({**head, "text": f"[This result was left out: it is over {MAX_LINE >> 20} MiB.]"})
    control.write(line)


def add_extra_forms(value: Any, bundle: dict[str, Any]) -> None:
    """Adds the forms that objects do not offer themselves."""
    if is_instance(value, "matplotlib.figure", "Figure"):
        image = io.BytesIO()
        value.savefig(image, format="png", bbox_inches="tight")
        bundle["image/png"] = image.getvalue()
    # These are extras: the result stands without them.
    with contextlib.suppress(Exception):
        if is_instance(value, "matplotlib.figure", "Figure"):
            if not hasattr(charts, "describe"):
                exec(compile(CHARTS_SOURCE, "<charts>", "exec"), vars(charts))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                bundle["e2b/chart"] = charts.describe(value)
        elif is_instance(value, "pandas", "DataFrame") and value.size <= MAX_TABLE_CELLS:
            bundle["e2b/data"] = {name: column.tolist() for name, column in value.items()}
        elif isinstance(value, (dict, list)) and "application/json" not in bundle:
            bundle["application/json"] = to_json_types(value)


class ImportHooks:
    """An `ImportHooks` adapts libraries as they are imported, so that unused ones cost nothing."""

    def __init__(self, hooks: dict[str, Callable[[Any], None]]) -> None:
        self.hooks = hooks

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Finds a hooked module with the other finders, and makes its loader run the hook."""
        if name not in self.hooks:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_and_adapt(module: types.ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    self.hooks[name](module)

            spec.loader.exec_module = load_and_adapt
        return spec


def adapt_matplotlib(matplotlib: Any) -> None:
    """Installs a backend that sends figures as results.

    It is set here and not in MPLBACKEND, since a child process could not import it.
    """
    from matplotlib.backend_bases import FigureManagerBase
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    manager = type("Manager", (FigureManagerBase,), {"show": lambda self: show_figures([self])})
    canvas = type("Canvas", (FigureCanvasAgg,), {"manager_class": manager})
    backend = types.ModuleType(MATPLOTLIB_BACKEND)
    sys.modules[MATPLOTLIB_BACKEND] = backend
    vars(backend).update(FigureCanvas=canvas, FigureManager=manager, show=lambda *_, **__: show_figures())
    matplotlib.rcParams["backend"] = f"module://{MATPLOTLIB_BACKEND}"


def show_figures(managers: list[Any] | None = None) -> None:
    """Displays and closes pyplot's figures, unless they belong to a backend that the user chose."""
    figures = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    # Indexing the settings could make matplotlib search for a backend.
    if (
        figures is None
        or dict.get(sys.modules["matplotlib"].rcParams, "backend") != f"module://{MATPLOTLIB_BACKEND}"
    ):
        return
    managers = managers or sorted(figures.get_all_fig_managers(), key=lambda manager: manager.num)
    try:
        for manager in managers:
            interpreter.display(manager.canvas.figure)
    finally:
        for manager in managers:
            figures.destroy(manager.num)


def adapt_pillow(module: Any) -> None:
    """Sends an image that is shown, or saved under a name, as a result, as E2B's clients expect."""
    save = module.Image.save

    def save_and_show(self: Any, fp: Any, *args: Any, **options: Any) -> None:
        save(self, fp, *args, **options)
        if isinstance(fp, str) and control.listening:
            with contextlib.suppress(Exception):
                interpreter.display(self)

    module.Image.save = save_and_show
    module.Image.show = lambda self, *_, **__: interpreter.display(self)
