"""Renders the lines of an accuracy report as an HTML table."""

import re
from collections.abc import Iterable
from html import escape

_MEASUREMENT = re.compile(r"(.+) (-?(?:inf|nan|[\d.]+(?:e[-+]?\d+)?))")


def render_verify_table(lines: Iterable[str]) -> str:
    """A line "SETTING: NAME VALUE, NAME VALUE" becomes a row with a column per name.

    Any other line is a paragraph: above the table if it precedes the first row, else in a collapsed section below.
    """
    introduction = list[str]()
    details = list[str]()
    rows = {}
    for line in lines:
        setting, _, text = line.rpartition(": ")
        matches = [_MEASUREMENT.fullmatch(part) for part in text.split(", ")]
        if setting and all(matches):
            rows[setting] = {match[1]: match[2] for match in matches if match}
        else:
            (details if rows else introduction).append(f"<p>{escape(line)}</p>")
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    header = _render_row("th", ["Setting", *columns])
    body = "".join(_render_row("td", [name, *(row.get(each, "") for each in columns)]) for name, row in rows.items())
    table = f"<table><thead>{header}</thead><tbody>{body}</tbody></table>" if rows else ""
    section = f"<details><summary>Details</summary>{''.join(details)}</details>" if details else ""
    return "".join(introduction) + table + section


def _render_row(tag: str, cells: list[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
