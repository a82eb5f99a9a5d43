"""A model and its file."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from indexer.basics.atomic import write_text
from indexer.errors import EvenrankError, did_you_mean
from reranker.core.candidates import GroupValue
from reranker.features import Provenance, parse_feature
from reranker.models.calibration import Calibration
from reranker.models.inputs import GroupInputs
from reranker.models.linear import Linear
from reranker.models.trees import Forest, Tree

FORMAT = 1
MAX_BYTES = 256 * 2**20


class Model(msgspec.Struct, frozen=True, dict=True, kw_only=True, forbid_unknown_fields=True):
    """The score is a linear part plus the sum of some trees; either may be absent.

    Both read the same inputs: the features in order, then the group inputs.
    """

    format: int = FORMAT
    training: dict[str, Any] = {}  # method, settings and held-out figures, for people to read
    feature_names: tuple[str, ...]
    group_inputs: tuple[GroupInputs, ...] = ()
    provenance: Provenance = Provenance()
    linear: Linear | None = None
    calibration: Calibration
    trees: tuple[Tree, ...] = ()

    def __post_init__(self) -> None:
        inputs = len(self.input_names)
        if not self.feature_names or len(set(self.feature_names)) < len(self.feature_names):
            raise ValueError("a model needs one or more features, each with its own name")
        if self.linear is None and not self.trees:
            raise ValueError("it has neither weights nor trees")
        if self.linear is not None and len(self.linear.weights) != inputs:
            raise ValueError(f"it has {len(self.linear.weights)} weights for {inputs} inputs")
        if any(column >= inputs for tree in self.trees for column in tree.inputs):
            raise ValueError(f"a tree reads beyond the model's {inputs} inputs")
        if not np.isfinite(sum(max(map(abs, tree.leaves)) for tree in self.trees)):
            raise ValueError("the trees' leaves are too large to add up")
        for name, definition in self.provenance.definitions.items():
            parse_feature(name, definition)

    def __repr__(self) -> str:
        return f"<Model {self.version}: {', '.join(self.input_names)}; {len(self.trees)} trees>"

    @property
    def input_names(self) -> list[str]:
        return [*self.feature_names, *(name for one in self.group_inputs for name in one.names)]

    @property
    def reads_groups(self) -> bool:
        return bool(self.group_inputs)

    @cached_property
    def version(self) -> str:
        """A short hash of the content."""
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:12]

    def predict(
        self,
        features: Mapping[str, NDArray[np.float64]],
        groups: Mapping[str, Sequence[GroupValue]] | None = None,
    ) -> NDArray[np.float64]:
        """Score documents. Features are bound by name; NaN and infinities count as missing."""
        inputs = self._inputs(features, groups or {})
        if self.linear is None:
            return self._forest.scores(inputs)
        scores = self.linear.scores(inputs)
        return scores + self._forest.scores(inputs) if self.trees else scores

    def relevance(self, scores: ArrayLike) -> NDArray[np.float64]:
        """The expected label at each score: positive and strictly increasing."""
        return self.calibration(scores)

    def save(self, path: str | Path) -> None:
        text = msgspec.json.encode(self).decode()
        write_text(path, (text if self.trees else msgspec.json.format(text)) + "\n")

    @cached_property
    def _forest(self) -> Forest:
        return Forest(self.trees)

    def _inputs(
        self,
        features: Mapping[str, NDArray[np.float64]],
        groups: Mapping[str, Sequence[GroupValue]],
    ) -> NDArray[np.float64]:
        try:
            columns = [features[name] for name in self.feature_names]
        except KeyError as error:
            name = error.args[0]
            raise EvenrankError(
                f"The model needs the feature {name!r}.{did_you_mean(name, features)} "
                f"Features given: {', '.join(features) or '(none)'}."
            ) from None
        for inputs in self.group_inputs:
            columns.extend(inputs.encode(self._values_of(inputs.attribute, groups)))
        try:
            return np.array(columns, dtype=np.float64).reshape(len(columns), len(columns[0]))
        except (TypeError, ValueError) as error:
            raise EvenrankError(
                f"Give one number per document for each feature, and one group: {error}"
            ) from error

    def _values_of(
        self, attribute: str, groups: Mapping[str, Sequence[GroupValue]]
    ) -> Sequence[GroupValue]:
        if attribute in groups:
            return groups[attribute]
        # A table calls its lone attribute "group", and an index calls it by its field.
        if len(groups) == len(self.group_inputs) == 1:
            return next(iter(groups.values()))
        raise EvenrankError(
            f"The model reads the group attribute {attribute!r}, but got "
            f"{', '.join(groups) or 'none'}. Give it, or train a model with --colorblind."
        )


class _Header(msgspec.Struct):
    format: int


def load_model(path: str | Path) -> Model:
    """Read and check a model file. The model is compiled and ready to serve on return."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise EvenrankError(f"Cannot read the model {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise EvenrankError(f"{path} is not a model: it is over {MAX_BYTES // 2**20} MB.")
    try:
        text = content.decode("utf-8-sig")
        found = msgspec.json.decode(text, type=_Header).format
        model = msgspec.json.decode(text, type=Model) if found == FORMAT else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise EvenrankError(
            f"{path} is damaged, or is not an evenrank model ({error}). "
            "Write it again with `evenrank train`."
        ) from error
    if model is None:
        raise EvenrankError(
            f"{path} has model format {found}, and this evenrank reads format {FORMAT}. "
            "Upgrade evenrank, or train the model again."
        )
    model.predict(
        dict.fromkeys(model.feature_names, np.zeros(2)),
        {inputs.attribute: [None, None] for inputs in model.group_inputs},
    )
    return model
