"""The report as one HTML page."""

import base64
import io
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from lightning_unlearn.audit import figures, wording
from lightning_unlearn.audit.findings import Findings


def render(report: Findings) -> str:
    """Every value is escaped, and the page's own policy forbids scripts and requests besides."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    pictures = {name: _data_url(figure) for name, figure in figures.draw(report).items()}
    return template.render(report=report, wording=wording, pictures=pictures)


def _data_url(figure: Any) -> str:
    content = io.BytesIO()
    figure.savefig(content, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()
