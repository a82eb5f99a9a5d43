"""A generated shop, loaded as an existing cluster would have it: with nothing of evenrank's."""

import time

import msgspec
import numpy as np
from opensearchpy import OpenSearch

BATCH = 10_000
KEYWORD, TEXT = {"type": "keyword"}, {"type": "text"}
MAPPING = {
    "properties": {
        **dict.fromkeys(("sku", "seller_size", "brand", "category", "origin"), KEYWORD),
        **dict.fromkeys(("title", "description"), TEXT),
        "price": {"type": "float"},
        "popularity": {"type": "integer"},
        "listed_at": {"type": "date"},
    }
}


def vocabulary(rng: np.random.Generator) -> np.ndarray:
    return np.array(["".join(rng.choice(list("bcdfgklmnprtaiou"), 6)) for _ in range(20_000)])


def texts(rng: np.random.Generator, words: np.ndarray, lengths: np.ndarray) -> list[str]:
    """One text of each length, with words as frequent as Zipf's law has them."""
    zipf = np.cumsum(1 / np.arange(1, len(words) + 1))
    drawn = words[np.searchsorted(zipf, rng.random(lengths.sum()) * zipf[-1])].tolist()
    ends = np.cumsum(lengths).tolist()
    return [" ".join(drawn[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


def load_shop(
    client: OpenSearch, name: str, rng: np.random.Generator, words: np.ndarray, count: int
) -> None:
    """Small sellers write longer titles, so BM25 ranks them lower."""
    settings = {"number_of_shards": 2, "number_of_replicas": 0, "refresh_interval": -1}
    client.indices.create(index=name, body={"settings": settings, "mappings": MAPPING})
    now = int(time.time() * 1000)
    for first in range(0, count, BATCH):
        size = min(BATCH, count - first)
        is_small = rng.random(size) < 0.4
        columns = {
            "sku": [f"p{number}" for number in range(first, first + size)],
            "seller_size": np.where(is_small, "small", "large").tolist(),
            "brand": [f"brand-{brand}" for brand in rng.zipf(1.5, size) % 500],
            "category": [f"category-{category}" for category in rng.integers(200, size=size)],
            "title": texts(rng, words, rng.integers(3, 9, size) + is_small),
            "description": texts(rng, words, rng.integers(15, 45, size)),
            "price": rng.lognormal(3, 1, size).round(2).tolist(),
            "popularity": np.minimum(rng.pareto(1.2, size) * 20, 1e9).astype(int).tolist(),
            "origin": ["home" if number % 10 else "abroad" for number in range(size)],
            "listed_at": [now - number % 365 * 86_400_000 for number in range(size)],
        }
        lines = []
        for values in zip(*columns.values(), strict=True):
            lines += [{"index": {"_id": values[0]}}, dict(zip(columns, values, strict=True))]
        assert not client.bulk(index=name, body=msgspec.json.Encoder().encode_lines(lines))[
            "errors"
        ]
    client.indices.refresh(index=name)


def plain_search(text: str) -> dict:
    return {"query": {"multi_match": {"query": text, "fields": ["title^2", "description"]}}}


def shop_page(text: str) -> dict:
    """A popularity boost, facets, highlights and 24 hits."""
    boost = {"field": "popularity", "modifier": "log2p"}
    return {
        "query": {"function_score": {**plain_search(text), "field_value_factor": boost}},
        "aggs": {
            "brands": {"terms": {"field": "brand"}},
            "categories": {"terms": {"field": "category"}},
            "prices": {"histogram": {"field": "price", "interval": 100, "min_doc_count": 1}},
        },
        "highlight": {"fields": {"title": {}, "description": {}}},
        "size": 24,
    }
