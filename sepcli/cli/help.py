"""Help text without Python type names or inequalities."""

import re
from typing import Any

from typer.core import TyperCommand

TYPE_NAME = re.compile(r" <.*>$")
RANGES = (
    (re.compile(r"([\d.]+)<=x<=([\d.]+)"), r"\1 to \2"),
    (re.compile(r"\bx>=([\d.]+)"), r"at least \1"),
    (re.compile(r"\bx<=([\d.]+)"), r"at most \1"),
)


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """The types of `ctx` and `formatter` are private to typer."""
        for title, kind in (("Arguments", "argument"), ("Options", "option")):
            parameters = [
                parameter for parameter in self.get_params(ctx) if parameter.param_type_name == kind
            ]
            records = filter(None, (parameter.get_help_record(ctx) for parameter in parameters))
            if rows := [(TYPE_NAME.sub("", name), _spell_out_ranges(text)) for name, text in records]:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _spell_out_ranges(text: str) -> str:
    for pattern, replacement in RANGES:
        text = pattern.sub(replacement, text)
    return text
