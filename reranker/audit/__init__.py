"""Who gets seen, and what fairness costs: for a table of results, or an impression log."""

from reranker.audit.auditing import audit_log, compare
from reranker.audit.report.audit import Audit

__all__ = ["Audit", "audit_log", "compare"]
