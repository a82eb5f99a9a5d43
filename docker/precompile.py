"""Fill numba's cache while the image is built, so that a container serves at once."""

import tempfile
from pathlib import Path

from reranker.config import ClusterSettings, IndexSettings
from reranker.demo.learning import noise_table
from reranker.fairness import CONSTRAINTS
from reranker.proxy.indices.fair_index import FairIndex
from reranker.training import DELTR, LambdaMART

with tempfile.TemporaryDirectory() as folder:
    model = Path(folder, "model.json")
    for estimator in (DELTR(gamma=1), LambdaMART()):
        estimator.fit(noise_table()).model_.save(model)
        for constraint in CONSTRAINTS:
            settings = IndexSettings(
                group="group",
                constraint=constraint,
                protected=["female"] if constraint == "fa_ir" else None,
                model=model,
                features={"feature": {"field": "feature"}},
            )
            FairIndex(
                "any", settings, False, ClusterSettings()
            )  # ranks a few windows, as at start-up
