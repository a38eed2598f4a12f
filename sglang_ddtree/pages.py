"""Fills the files in `templates`. Values are escaped in HTML and SVG."""

from typing import Any

import jinja2


def render(template: str, /, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sglang_ddtree"),
        autoescape=jinja2.select_autoescape(["html", "svg"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(values)
