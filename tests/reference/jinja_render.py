"""Renders chat templates with Jinja2, under the settings that transformers documents.

Reads [{"source": TEMPLATE, "variables": {...}}, ...] on standard input. Writes, for each,
{"text": ...}, {"raised": the template's words} or {"failed": why}.
"""

import functools
import json
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment


class RaisedError(Exception):
    """The template's own complaint."""


def raise_exception(words: str) -> NoReturn:
    raise RaisedError(words)


@functools.cache
def compiled(source: str) -> Template:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    now = datetime.now().astimezone()
    functions = {"raise_exception": raise_exception, "strftime_now": now.strftime}
    return jinja.from_string(source, functions)


def render(source: str, variables: dict[str, Any]) -> dict[str, str]:
    try:
        return {"text": compiled(source).render(variables)}
    except RaisedError as error:
        return {"raised": str(error)}
    except (TemplateError, TypeError) as error:
        return {"failed": str(error)}


if __name__ == "__main__":
    print(json.dumps([render(**job) for job in json.load(sys.stdin)]))
