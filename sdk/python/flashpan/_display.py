"""This module shows what a sandbox sent, without letting it run script or control a terminal."""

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
_MAX_SHOWN_CHARS = 100_000
_FRAME_HEAD = (
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
    "<style>body{font:13px sans-serif;background:#fff}table{border-collapse:collapse;border:0}"
    "td,th{padding:4px 8px;border:0;border-bottom:1px solid #ddd;text-align:right}</style>"
)


def escape_controls(text: str) -> str:
    """Returns the text without colours, and with every other control character spelt out."""
    plain = _COLOURS.sub("", text).replace("\r\n", "\n")
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], plain)


def write_stderr(text: str) -> None:
    """Writes to standard error, if there is one."""
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):
        pass


def html_text(text: str, is_error: bool = False) -> str:
    """Returns the text as an escaped `<pre>` element. The middle of a long text is left out."""
    if len(text) > _MAX_SHOWN_CHARS:
        text = f"{text[: _MAX_SHOWN_CHARS // 2]}\n[…]\n{text[-_MAX_SHOWN_CHARS // 2 :]}"
    style = ' style="background:rgba(255,0,0,.1)"' if is_error else ""
    # MathJax, which can make links, leaves `pre` alone.
    return f"<pre{style}>{escape(escape_controls(text))}</pre>" if text else ""


def html_image(subtype: str, encoded: str) -> str:
    """Returns an `<img>` element for an image in base64, or nothing if `encoded` is not base64."""
    return f'<img src="data:image/{subtype};base64,{encoded}">' if _BASE64.fullmatch(encoded) else ""


def html_svg(svg: str) -> str:
    """Returns an SVG as an `<img>` element, in which it can run no script and fetch nothing."""
    return html_image("svg+xml", base64.b64encode(svg.encode(errors="replace")).decode())


def html_frame(html: str) -> str:
    """Returns untrusted HTML inside an `<iframe>`.

    With an empty `sandbox` attribute the frame has no script, forms or origin, and its content security
    policy lets it fetch nothing.
    """
    height = min(60 + 26 * max(html.count("<tr"), 2), 480)
    return (
        f'<iframe sandbox="" style="width:100%;height:{height}px;border:0;resize:vertical" '
        f'srcdoc="{escape(_FRAME_HEAD + escape_controls(html))}"></iframe>'
    )
