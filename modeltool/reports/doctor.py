"""Text for the report of doctor."""

from modeltool.commands.doctor import DoctorReport
from modeltool.reports.tables import blocks, facts


def doctor_text(report: DoctorReport) -> str:
    checks = facts(*((one.name, "FAILED: " * (one.status == "fault") + one.detail) for one in report.checks))
    remedies = facts(*((one.name, one.remedy) for one in report.checks))
    return blocks(checks, remedies, "PASSED" if report.passed else "FAILED")
