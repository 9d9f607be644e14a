"""An audit as JUnit XML: a test case for each checkpoint."""

import re
from xml.etree import ElementTree

from nanhunt.audit import AuditResult
from nanhunt.report.audit.text import by_checkpoint, condensed
from nanhunt.report.terminal import printable

_MOST_LINES = 100


def junit_xml(result: AuditResult, fail_on: str) -> bytes:
    findings = by_checkpoint(result)
    root = ElementTree.Element("testsuites", name="nanhunt")
    suite = ElementTree.SubElement(root, "testsuite", name="nanhunt audit")
    paths = dict.fromkeys([*(one.path for one in result.checkpoints), *findings])
    for path in paths:
        case = ElementTree.SubElement(
            suite, "testcase", classname="nanhunt.audit", name=_text(str(path))
        )
        if not (own := findings.get(path)):
            continue
        lines = [f"{f.severity} {f.rule}: {_text(f.message)}" for f in own[:_MOST_LINES]]
        if len(own) > _MOST_LINES:
            lines.append(f"and {len(own) - _MOST_LINES:,} more")
        if own[0].severity in ("error", fail_on):
            detail = ElementTree.SubElement(
                case, "failure", type=own[0].rule, message=_text(condensed(own)[0].message)
            )
        else:
            detail = ElementTree.SubElement(case, "system-out")
        detail.text = "\n".join(lines)
    failures = len(suite.findall("testcase/failure"))
    for element in (root, suite):
        element.attrib.update(tests=str(len(paths)), failures=str(failures), errors="0")
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"


def _text(text: str) -> str:
    """XML cannot carry control characters or these two, even escaped."""
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))
