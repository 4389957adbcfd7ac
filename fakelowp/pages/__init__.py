"""Self-contained HTML pages. Templates lie in this folder and extend base.html."""

import math
import re
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from fakelowp import __version__
from fakelowp.printing import visible


def number(value: float) -> str:
    """Three digits, as in 0.0123, 3,000 or 5.2e5."""
    if math.isfinite(value) and 1000 <= abs(value) < 100_000:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.3g}")


def _finalize(value: Any) -> Any:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    environment.globals["version"] = __version__
    return environment


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)
