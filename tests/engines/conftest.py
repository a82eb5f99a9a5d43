"""These tests need more than the plain OpenSearch of `make test`. `make test-engines` runs them."""

from tests.proxy.conftest import indexed_jobs, jobs, load, shim, with_pipeline

__all__ = ["indexed_jobs", "jobs", "load", "shim", "with_pipeline"]
