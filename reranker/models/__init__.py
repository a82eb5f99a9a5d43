"""Trained models: predict, calibrate, save and load. Serving one needs only numpy and numba."""

from reranker.models.calibration import Calibration
from reranker.models.inputs import CategoryInput, GroupInputs
from reranker.models.linear import Linear
from reranker.models.model import Model, load_model
from reranker.models.trees import Tree

__all__ = ["Calibration", "CategoryInput", "GroupInputs", "Linear", "Model", "Tree", "load_model"]
