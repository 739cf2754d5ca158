"""Verdicts as JUnit XML, for CI servers."""

import re
from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from optrace.replay.checking.verdict import Verdict

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_junit(verdicts: list[Verdict], path: Path, strict: bool) -> None:
    tags = [_tag(verdict, strict) for verdict in verdicts]
    counts = Counter(tags)
    root = Element("testsuites")
    totals = {
        "tests": len(tags),
        "failures": counts["failure"],
        "errors": counts["error"],
        "skipped": counts["skipped"],
    }
    suite = SubElement(root, "testsuite", {name: str(count) for name, count in totals.items()}, name="optrace")
    for verdict, tag in zip(verdicts, tags, strict=True):
        test = SubElement(
            suite, "testcase", classname=_text(verdict.op), name=_text(verdict.id), file=_text(verdict.path)
        )
        if tag:
            SubElement(test, tag, type=verdict.status, message=_text(verdict.reason)).text = _text(str(verdict))
    indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _tag(verdict: Verdict, strict: bool) -> str | None:
    if verdict.status in ("error", "crash") or verdict.cause == "unreadable":
        return "error"
    return "failure" if verdict.fails(strict) else None if verdict else "skipped"


def _text(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)
