"""Reading the templates, styles and scripts from which the HTML pages are made."""

from importlib.resources import files


def read_asset(name: str) -> str:
    """Return the text of a file in this package."""
    return files("optrace.report").joinpath(name).read_text(encoding="utf-8")


def read_style(name: str) -> str:
    """Return the style sheet of one page, after the colours that all pages share."""
    return read_asset("colours.css") + read_asset(name)
