import threading

from reranker.tables.reading import read_ahead


def test_a_dropped_reader_waits_for_no_thread_and_leaves_none():
    """The garbage collector may close it under one of `threading`'s locks, where a wait hangs."""
    dropped, waited, threads = threading.Event(), [], []

    def batches():
        threads.append(threading.current_thread())
        yield 1
        waited.append(not dropped.wait(10))
        yield 2

    reader = read_ahead(batches())
    assert next(reader) == 1
    reader.close()
    dropped.set()
    threads[0].join(30)
    assert waited == [False]
    assert not threads[0].is_alive()
