"""Tables with one row per query and document: reading, writing, and their standard columns."""

from reranker.tables.grouping import group_columns, group_frame, group_values
from reranker.tables.joins import by_query, check_unique, join_groups, join_labels, zero_unlisted
from reranker.tables.reading import read_batches, read_table
from reranker.tables.standard import AnyFrame, as_pandas, feature_names, is_frame, standardize
from reranker.tables.writing import check_writable, write_table

__all__ = [
    "AnyFrame",
    "as_pandas",
    "by_query",
    "check_unique",
    "check_writable",
    "feature_names",
    "group_columns",
    "group_frame",
    "group_values",
    "is_frame",
    "join_groups",
    "join_labels",
    "read_batches",
    "read_table",
    "standardize",
    "write_table",
    "zero_unlisted",
]
