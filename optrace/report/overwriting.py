"""Making sure that a report replaces only an earlier report, and never one of the user's files."""

import os
import re
from pathlib import Path

from optrace.model.errors import UsageError

_BYTES_SEARCHED = 1024
_START_OF_A_PAGE = re.compile(rb"<!doctype html>.*<title>optrace (report|replay|stress|bench|diff)</title>", re.DOTALL)
_START_OF_JUNIT = re.compile(rb'<\?xml[^>]*>\s*<testsuites>\s*<testsuite [^>]*name="optrace"')


def check_report_paths(html: Path | None, junit_xml: Path | None) -> None:
    """Raise `UsageError` if a report would replace one of the user's files, or the other report."""
    if html and junit_xml and os.path.realpath(html) == os.path.realpath(junit_xml):
        raise UsageError(f"--html and --junit-xml both name {html}; give each report its own file")
    if html:
        check_can_overwrite_with_page(html)
    if junit_xml:
        check_can_overwrite_with_junit(junit_xml)


def check_can_overwrite_with_page(path: Path) -> None:
    """Raise `UsageError` if writing an HTML page here would replace a file that is not an earlier page."""
    _check_replaceable(path, _START_OF_A_PAGE, "page")


def check_can_overwrite_with_junit(path: Path) -> None:
    """Raise `UsageError` if writing JUnit XML here would replace a file that is not an earlier JUnit report."""
    _check_replaceable(path, _START_OF_JUNIT, "JUnit report")


def _check_replaceable(path: Path, start_of_own_file: re.Pattern[bytes], noun: str) -> None:
    """Raise `UsageError` if there is a file at the path that is neither empty nor written by optrace."""
    if not path.is_file():
        return
    with open(path, "rb") as file:
        start = file.read(_BYTES_SEARCHED)
    if start and not start_of_own_file.match(start):
        raise UsageError(f"{path} exists, and is no {noun} that optrace wrote; remove it or choose another name")
