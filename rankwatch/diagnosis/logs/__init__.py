"""Finds the failure in a launcher's output, and says what can be proved of it."""

from rankwatch.diagnosis.logs.matching import answer_from_record, could_hold
from rankwatch.diagnosis.logs.report import report_from_log
from rankwatch.diagnosis.logs.root_cause import Failure, find_failure

__all__ = ["Failure", "answer_from_record", "could_hold", "find_failure", "report_from_log"]
