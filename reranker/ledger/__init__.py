"""Fair exposure over all traffic: books of what each group is due and has received."""

from reranker.ledger.memory import ExposureLedger
from reranker.ledger.pricing import PricedOrder, replay

__all__ = ["ExposureLedger", "PricedOrder", "replay"]
