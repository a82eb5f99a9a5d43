"""Connect to a Dask scheduler."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from indexer.errors import EvenrankError

CONNECT_SECONDS = 10


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yield a `distributed.Client` for a cluster that has at least one worker."""
    try:
        from distributed import Client
    except ImportError as error:
        raise EvenrankError(
            "--scheduler needs Dask. In a clone of evenrank, run: pip install '.[dask]'"
        ) from error
    try:
        client = Client(address, timeout=CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise EvenrankError(
            f"No Dask scheduler answers at {address} ({error}). "
            "Start one with `dask scheduler`; its address looks like tcp://127.0.0.1:8786."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=CONNECT_SECONDS)
        except TimeoutError as error:
            raise EvenrankError(
                f"The Dask scheduler at {address} has no workers. "
                f"Start some with `dask worker {address}`."
            ) from error
        yield client
