"""Turn search logs into training tables, corrected for position bias."""

from reranker.clicks.position_bias import PositionBias
from reranker.clicks.simulation import simulate_clicks
from reranker.clicks.sources import LogIndex
from reranker.clicks.table import ClickTable, click_table

__all__ = [
    "ClickTable",
    "LogIndex",
    "PositionBias",
    "click_table",
    "simulate_clicks",
]
