"""Showing what a sandbox sent, without letting it run script in a notebook or control a terminal."""

from __future__ import annotations

import base64
import re
import sys
from html import escape

_COLOURS = re.compile(r"\x1b\[[0-9;]{0,64}m")
# Controls other than tab and newline, marks that change direction, and halves of surrogate pairs.
_CONTROLS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]+")
_MAX_SHOWN = 100_000
_FRAME_HEAD = (
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
    "<style>body{font:13px sans-serif;background:#fff}table{border-collapse:collapse;border:0}"
    "td,th{padding:4px 8px;border:0;border-bottom:1px solid #ddd;text-align:right}</style>"
)


def inert(text: str) -> str:
    """Drops colours, and spells out every other control."""
    plain = _COLOURS.sub("", text).replace("\r\n", "\n")
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], plain)


def tell(text: str) -> None:
    """Writes to standard error, if there is one."""
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):
        pass


def block(text: str, is_error: bool = False) -> str:
    if len(text) > _MAX_SHOWN:
        text = f"{text[: _MAX_SHOWN // 2]}\n[…]\n{text[-_MAX_SHOWN // 2 :]}"
    style = ' style="background:rgba(255,0,0,.1)"' if is_error else ""
    # MathJax, which can make links, leaves `pre` alone.
    return f"<pre{style}>{escape(inert(text))}</pre>" if text else ""


def picture(kind: str, encoded: str) -> str:
    return f'<img src="data:image/{kind};base64,{encoded}">' if _BASE64.fullmatch(encoded) else ""


def drawing(svg: str) -> str:
    """As an image, an SVG runs no script and fetches nothing."""
    return picture("svg+xml", base64.b64encode(svg.encode(errors="replace")).decode())


def page(html: str) -> str:
    """With an empty `sandbox` a frame has no script, forms or origin. Its policy lets it fetch nothing."""
    height = min(60 + 26 * max(html.count("<tr"), 2), 480)
    return (
        f'<iframe sandbox="" style="width:100%;height:{height}px;border:0;resize:vertical" '
        f'srcdoc="{escape(_FRAME_HEAD + inert(html))}"></iframe>'
    )
