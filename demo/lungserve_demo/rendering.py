"""The Jinja environment. Its templates escape file names and the text of model cards."""

from importlib.resources import files
from pathlib import PurePath

from jinja2 import Environment, PackageLoader, StrictUndefined

from lungserve.inference.thresholds import compute_stage_score
from lungserve_demo import descriptions, sessions
from lungserve_gateway.outputs import display_names


def read_static_file(name: str) -> str:
    return (files("lungserve_demo") / "static" / name).read_text(encoding="utf-8")


def render_template(template: str, **values: object) -> str:
    return _ENVIRONMENT.get_template(f"{template}.html").render(values).strip()


_ENVIRONMENT = Environment(
    loader=PackageLoader("lungserve_demo"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals |= {
    "compute_stage_score": compute_stage_score,
    "descriptions": descriptions,
    "display_names": display_names,
    "read_static_file": read_static_file,
    "MAX_RETAINED_FRAMES": sessions.MAX_RETAINED_FRAMES,
    "SESSION_TTL_S": sessions.SESSION_TTL_S,
}
_ENVIRONMENT.filters |= {
    "basename": lambda path: PurePath(path).name,
    "capfirst": lambda text: text[:1].upper() + text[1:],
    "class_names": display_names.format_classes,
    "percent": "{:.0%}".format,
    "probability": display_names.format_probability,
}
