"""Templates, in which users' text is always escaped."""

import base64
import io
from typing import Any

import jinja2
from PIL import Image

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("memeray.reports"),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def _figure(value: float | None, digits: int = 3) -> str:
    return "" if value is None else f"{value:.{digits}f}"


_TEMPLATES.filters |= {
    "figure": _figure,
    "percent": lambda value: "" if value is None else "<1%" if 0 < value < 0.01 else f"{value:.0%}",
    "count": lambda value: f"{value:,}",
    # Markdown has no escape inside a code span, but a span cannot end without a backtick or a blank line.
    "code": lambda value: f"`{' '.join(str(value).replace('`', ' ').split())}`",
}


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def picture_uri(picture: Image.Image, longest_side: int) -> str:
    picture, file = picture.copy(), io.BytesIO()
    picture.thumbnail((longest_side, longest_side))
    picture.save(file, "JPEG", comment=b"")
    return data_uri(file.getvalue(), "image/jpeg")
