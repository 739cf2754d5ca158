"""Writing replay's verdicts as JUnit XML, which CI servers can show."""

import re
from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from optrace.replay.checking.verdict import Verdict

_FORBIDDEN_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_junit(verdicts: list[Verdict], path: Path, strict: bool) -> None:
    """Write one test suite with a test for each verdict. If `strict`, a case whose values were not compared fails."""
    tags = [_problem_tag(verdict, strict) for verdict in verdicts]
    tag_counts = Counter(tags)
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        tests=str(len(verdicts)),
        failures=str(tag_counts["failure"]),
        errors=str(tag_counts["error"]),
        skipped=str(tag_counts["skipped"]),
        name="optrace",
    )
    for verdict, tag in zip(verdicts, tags, strict=True):
        _add_test(suite, verdict, tag)
    indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _problem_tag(verdict: Verdict, strict: bool) -> str | None:
    """Return the tag by which JUnit marks a test that did not pass, or None for a pass."""
    # JUnit has "error" for a test that could not run to its end, and "failure" for one with a wrong result.
    if verdict.status in ("error", "crash") or verdict.cause == "unreadable":
        return "error"
    if verdict.fails_the_command(strict):
        return "failure"
    return None if verdict.passed else "skipped"


def _add_test(suite: Element, verdict: Verdict, problem_tag: str | None) -> None:
    attributes = {"classname": verdict.op, "name": verdict.id, "file": verdict.path}
    test = SubElement(suite, "testcase", {name: _xml_text(text) for name, text in attributes.items()})
    if problem_tag is not None:
        problem = SubElement(test, problem_tag, type=verdict.status, message=_xml_text(verdict.reason))
        problem.text = _xml_text(str(verdict))


def _xml_text(text: str) -> str:
    """Return the text with a replacement character for each one that XML does not allow."""
    return _FORBIDDEN_IN_XML.sub("\ufffd", text)
