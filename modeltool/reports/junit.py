"""A run as JUnit XML, with a test case for each gate."""

from xml.etree import ElementTree

from modeltool.core.text import printable
from modeltool.reports.run_report import RunReport
from modeltool.reports.verdicts import amount


def run_junit(report: RunReport) -> str:
    counts = {
        "tests": str(len(report.gates)),
        "failures": str(sum(not gate.passed for gate in report.gates)),
        "errors": "0",
    }
    root = ElementTree.Element("testsuites", counts)
    name = printable(report.output.name.replace(".rejected", ""))
    suite = ElementTree.SubElement(root, "testsuite", counts, name=name, timestamp=report.finished)
    for gate in report.gates:
        case = ElementTree.SubElement(suite, "testcase", classname="modeltool", name=printable(gate.name))
        figures = None
        if gate.value is not None:
            figures = f"{amount(gate, gate.value)} against a limit of {amount(gate, gate.limit)}"
        message = printable("; ".join(filter(None, [figures, gate.note])))
        if gate.passed:
            ElementTree.SubElement(case, "system-out").text = message
        else:
            ElementTree.SubElement(case, "failure", message=message).text = printable(gate.advice or "")
    ElementTree.SubElement(suite, "system-err").text = "\n".join(map(printable, report.warnings))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"
