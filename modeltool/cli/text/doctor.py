"""Text for the report of doctor."""

from modeltool.api.doctor import DoctorReport
from modeltool.reports.tables import blocks, facts


def doctor_text(report: DoctorReport) -> str:
    checks = facts(*((check.name, "FAILED: " * (check.status == "fault") + check.detail) for check in report.checks))
    remedies = facts(*((check.name, check.remedy) for check in report.checks))
    return blocks(checks, remedies, "PASSED" if report.passed else "FAILED")
