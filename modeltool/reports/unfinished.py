"""The reports of a run that has not come to a verdict. They replace those of the run before."""

import html
import json
from xml.etree import ElementTree

from modeltool.core.report import REPORT_VERSION
from modeltool.core.text import markdown_cell, printable

_TITLE = "the run did not finish"


def unfinished_reports(cause: str, exit_code: int | None) -> dict[str, str]:
    counts = {"tests": "1", "failures": "0", "errors": "1"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="modeltool")
    case = ElementTree.SubElement(suite, "testcase", classname="modeltool", name="run")
    ElementTree.SubElement(case, "error", message=printable(cause))
    document = {"report_version": REPORT_VERSION, "passed": False, "error": cause, "exit_code": exit_code}
    head = f'<!doctype html>\n<meta charset="utf-8">\n<title>Failed: {_TITLE}</title>\n'
    return {
        "junit.xml": ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n",
        "report.json": json.dumps(document, indent=2) + "\n",
        "report.md": f"## modeltool ❌ FAILED: {_TITLE}\n\n{markdown_cell(cause)}\n",
        "report.html": f"{head}<h1>FAILED: {_TITLE}</h1>\n<p>{html.escape(printable(cause))}</p>\n",
    }
