"""Who gets seen, and what fairness costs: for a table of results, or an impression log."""

from reranker.audit.comparison import compare
from reranker.audit.logs import audit_log
from reranker.audit.report.outputs import Audit

__all__ = ["Audit", "audit_log", "compare"]
