"""Fill numba's cache while the image is built, so that a container serves at once."""

import tempfile
from pathlib import Path

from reranker.config import ClusterSettings, IndexSettings
from reranker.demo.learning import noise_table
from reranker.fairness import CONSTRAINTS
from reranker.proxy.indices.fair_index import FairIndex
from reranker.training import DELTR, LambdaMART

policies = [{"constraint": name} for name in CONSTRAINTS if name != "fa_ir"]
policies += [
    {"constraint": "fa_ir", "protected": ["female"]},
    {"max_cost": 0.05, "max_per_page": 3},
    {"constraint": "demographic_parity", "max_cost": 0.05},
    {"scope": "traffic"},
    {"scope": "traffic", "max_cost": 0.05, "max_per_page": 3},
]
with tempfile.TemporaryDirectory() as folder:
    model, features = Path(folder, "model.json"), {"feature": {"field": "feature"}}
    for estimator in (DELTR(gamma=1), LambdaMART()):
        estimator.fit(noise_table()).model_.save(model)
        for policy in policies:
            settings = IndexSettings(group="group", model=model, features=features, **policy)
            # This ranks a few windows, as at start-up.
            FairIndex("any", settings, logged=False, cluster=ClusterSettings())
