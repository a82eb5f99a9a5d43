"""The ways in which a request ends without a fair page."""

from typing import Any, ClassVar

STATUS_HEADER = "X-Evenrank-Status"


def status_header(status: str, reason: str | None) -> str:
    return f"{status}; reason={reason}" if reason else status


class NotReranked(Exception):
    """The caller gets the engine's own answer.

    `reason` goes to the caller, so it is a fixed word. `detail` may name groups and features,
    and goes to the operator's log alone.
    """

    status: ClassVar[str]

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.reason, self.detail = reason, detail

    @property
    def header(self) -> str:
        return status_header(self.status, self.reason)


class Skipped(NotReranked):
    """This kind of search has no fair order."""

    status = "skipped"


class Degraded(NotReranked):
    """The search should have been reranked, and something failed."""

    status = "degraded"


class Refused(Exception):
    """The proxy answers by itself, with an error in the engine's shape."""

    def __init__(self, code: int, kind: str, message: str, header: str | None = None) -> None:
        super().__init__(message)
        self.code, self.kind = code, kind
        self.header = header or f"{'degraded' if code >= 500 else 'skipped'}; reason={kind}"

    @property
    def body(self) -> dict[str, Any]:
        cause = {"type": f"evenrank_{self.kind}_exception", "reason": str(self)}
        return {"error": {"root_cause": [cause], **cause}, "status": self.code}
