"""An exported model that needs no script, so that Elastic's minimal server can run it too."""

import numpy as np
import pandas as pd

from reranker import Retriever
from reranker.features import Provenance, fill
from reranker.models import Calibration, Linear, Model
from reranker.models.export import to_rescore
from tests.proxy.conftest import FEATURES, QUERY

TEXT, COUNT = "python data", 240


def test_the_engine_scores_as_the_model_does(client, jobs):
    features = {name: FEATURES[name] for name in ("secret_title", "secret_summary")}
    model = Model(
        feature_names=("engine_score", *features),
        provenance=Provenance(features),
        linear=Linear(weights=(0.5, -0.8, 0.3), means=(1, 1, 1), scales=(0.5, 0.6, 2)),
        calibration=Calibration((0, 1), (0.1, 0.9)),
    )
    retriever = Retriever(client, jobs, "gender", COUNT, QUERY, features)
    table = retriever.transform(pd.DataFrame({"query": [TEXT]}))
    expected = pd.Series(model.predict(model.features_of(table)), table["docno"])
    body = fill({"query": QUERY, "size": COUNT, **to_rescore(model, window=COUNT)}, TEXT)
    hits = client.search(index=jobs, body=body)["hits"]["hits"]
    served = pd.Series({hit["_id"]: hit["_score"] for hit in hits})
    assert np.ptp(served - expected) < 1e-4 < 1 < np.ptp(expected)
    assert set(served.index) == set(expected.index)
