"""A model and its file."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from indexer.basics.atomic import write_text
from indexer.basics.fields import find_name
from indexer.errors import EvenrankError, did_you_mean
from reranker.core.candidates import GroupValue
from reranker.features import ENGINE_SCORE, Provenance, parse_feature
from reranker.models.calibration import Calibration
from reranker.models.foreign import USE_ITS_SCORES, kind_of_model
from reranker.models.inputs import CategoryEncoder, CategoryInput, GroupInputs
from reranker.models.linear import Linear
from reranker.models.trees import Forest, Tree

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 2
MAX_BYTES = 256 * 2**20
_CELLS_AT_ONCE = 2**22

Features = Mapping[str, NDArray[Any]]
Groups = Mapping[str, Sequence[GroupValue]]


class Model(msgspec.Struct, frozen=True, dict=True, kw_only=True, forbid_unknown_fields=True):
    """A trained ranking model. Its score is a linear part plus some trees; either may be absent.

    Both read the same inputs: the numeric features in order, the category inputs, then the group
    inputs. Get one from an estimator's `model_`, or from `load_model`.
    """

    format: int = FORMAT  # format 1 lacks the last three keys
    training: dict[str, Any] = {}  # method, settings and held-out figures, for people to read
    feature_names: tuple[str, ...]
    group_inputs: tuple[GroupInputs, ...] = ()
    provenance: Provenance = Provenance()
    linear: Linear | None = None
    calibration: Calibration
    trees: tuple[Tree, ...] = ()
    category_inputs: tuple[CategoryInput, ...] = ()
    # An imported booster may need these two.
    zero_is_missing: bool = False
    link: Literal["logistic", "exp"] | None = None  # applied to the sum

    def __post_init__(self) -> None:
        inputs = len(self.input_names)
        if not self.categorical_features <= set(self.feature_names):
            raise ValueError("a category input reads a feature that the model does not list")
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
        names = [*self.feature_names, *(name for one in self.group_inputs for name in one.names)]
        return f"<Model {self.version}: {', '.join(names)}; {len(self.trees)} trees>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel between processes as the file's content, without the compiled look-ups."""
        return _decode, (self._content,)

    @cached_property
    def categorical_features(self) -> frozenset[str]:
        """The features whose values are names, such as a city. The others are numbers."""
        return frozenset(one.feature for one in self.category_inputs)

    @cached_property
    def numeric_features(self) -> list[str]:
        return [name for name in self.feature_names if name not in self.categorical_features]

    @cached_property
    def input_names(self) -> list[str]:
        categories = [one.name for one in self.category_inputs]
        groups = [name for one in self.group_inputs for name in one.names]
        return [*self.numeric_features, *categories, *groups]

    @cached_property
    def version(self) -> str:
        """A short hash of the content."""
        return hashlib.sha256(self._content).hexdigest()[:12]

    def predict(self, features: Features, groups: Groups | None = None) -> NDArray[np.float64]:
        """Score documents.

        Args:
            features: for each name in `feature_names`, one value per document. NaN and infinities
                count as missing, and so does None for a categorical feature.
            groups: for each attribute that the model reads, one group per document.

        Returns:
            One score per document. Higher is better.
        """
        groups = groups or {}
        if not all(map(features.__contains__, self.feature_names)):
            features = {name: features[_column(name, features)] for name in self.feature_names}
        count = len(features[self.feature_names[0]])
        step = max(256, _CELLS_AT_ONCE // len(self.input_names))
        if count <= step:
            return self._scores(self._inputs(features, groups))
        # In pieces, so that a large table is never copied whole.
        pieces = [slice(start, start + step) for start in range(0, count, step)]
        inputs = (self._inputs(_sliced(features, at), _sliced(groups, at)) for at in pieces)
        return np.concatenate([self._scores(piece) for piece in inputs])

    def features_of(self, table: "pd.DataFrame") -> dict[str, NDArray[Any]]:
        """A table's columns as `predict` takes them."""
        features: dict[str, NDArray[Any]] = {}
        for name in self.feature_names:
            column = feature_column(table, name)
            if name in self.categorical_features:
                features[name] = table[column].to_numpy(object, copy=True)
                features[name][table[column].isna().to_numpy()] = None
                continue
            try:
                features[name] = table[column].to_numpy(np.float64, na_value=np.nan)
            except (TypeError, ValueError) as error:
                raise EvenrankError(f"The model needs numbers in {column!r}: {error}.") from error
        return features

    def relevance(self, scores: ArrayLike) -> NDArray[np.float64]:
        """The expected label at each of the model's `scores`: positive and strictly increasing."""
        return self.calibration(scores)

    def save(self, path: str | Path) -> None:
        """Write the model to `path` as JSON, atomically."""
        text = self._content.decode()
        write_text(path, (text if self.trees else msgspec.json.format(text)) + "\n")

    @cached_property
    def _content(self) -> bytes:
        return msgspec.json.encode(self)

    @cached_property
    def _forest(self) -> Forest:
        return Forest(self.trees)

    @cached_property
    def _encoders(self) -> list[tuple[str, list[int], CategoryEncoder]]:
        """Each categorical feature, where its inputs lie among the category inputs, and how."""
        encoders = []
        for feature in self.categorical_features:
            own = {at: one for at, one in enumerate(self.category_inputs) if one.feature == feature}
            encoders.append((feature, list(own), CategoryEncoder(list(own.values()))))
        return encoders

    def _scores(self, inputs: NDArray[np.float64]) -> NDArray[np.float64]:
        scores = self.linear.scores(inputs) if self.linear else np.zeros(inputs.shape[1])
        if self.trees:
            scores += self._forest.scores(inputs)
        if self.link == "logistic":
            return np.exp(-np.logaddexp(0, -scores))
        if self.link == "exp":
            scores = np.exp(scores.clip(max=700))
        return scores

    def _inputs(self, features: Features, groups: Groups) -> NDArray[np.float64]:
        count = len(features[self.feature_names[0]])
        numbers = [features[name] for name in self.numeric_features]
        members = [one.encode(self._values_of(one.attribute, groups)) for one in self.group_inputs]
        try:
            numeric = np.array(numbers, dtype=np.float64).reshape(len(numbers), count)
            if self.zero_is_missing:
                numeric[numeric == 0] = np.nan
            if not (self.category_inputs or members):
                return numeric
            categories = np.empty((len(self.category_inputs), count), np.bool_)
            for feature, rows, encoder in self._encoders:
                categories[rows] = encoder.encode(features[feature])
            return np.concatenate([numeric, categories, *members])
        except (TypeError, ValueError) as error:
            raise EvenrankError(
                f"Give one number per document for each feature, and one group: {error}"
            ) from error

    def _values_of(self, attribute: str, groups: Groups) -> Sequence[GroupValue]:
        if attribute in groups:
            return groups[attribute]
        # A table calls its lone attribute "group", and an index calls it by its field.
        if len(groups) == len(self.group_inputs) == 1:
            return next(iter(groups.values()))
        raise EvenrankError(
            f"The model reads the group attribute {attribute!r}, but got "
            f"{', '.join(groups) or 'none'}. Give it, or train a model with --colorblind."
        )


def feature_column(table: "pd.DataFrame", feature: str) -> str:
    """The column that holds a feature. `score` stands in for `engine_score`."""
    if feature == ENGINE_SCORE and feature not in table and "score" in table:
        return "score"
    return _column(feature, table.columns)


def _column(feature: str, columns: Iterable[object]) -> str:
    """Spelled as loosely as a file's header may be: LightGBM turns a name's spaces into `_`."""
    names = list(map(str, columns))
    if (found := find_name([feature], names)) is None:
        raise EvenrankError(
            f"The model needs the feature {feature!r}.{did_you_mean(feature, names)} "
            f"Columns: {', '.join(names) or '(none)'}."
        )
    return found


def _sliced(columns: Mapping[str, Any], rows: slice) -> dict[str, Any]:
    return {name: values[rows] for name, values in columns.items()}


def _decode(content: bytes) -> Model:
    model = msgspec.json.decode(content, type=Model)
    # Logs name a model by the hash of its content, which must not change with the format's keys.
    vars(model)["_content"] = msgspec.json.format(content, indent=-1)
    return model


class _Header(msgspec.Struct):
    format: int


def read_model_file(path: str | Path) -> bytes:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise EvenrankError(f"Cannot read the model {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise EvenrankError(f"{path} is not a model: it is over {MAX_BYTES // 2**20} MB.")
    return content


def load_model(path: str | Path) -> Model:
    """Read and check a model file.

    Args:
        path: a file from `evenrank train` or `Model.save`.

    Returns:
        The model.
    """
    content = read_model_file(path)
    try:
        text = content.decode("utf-8-sig").encode()
        found = msgspec.json.decode(text, type=_Header).format
        model = _decode(text) if 1 <= found <= FORMAT else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        kind = kind_of_model(content)
        if kind:
            raise EvenrankError(
                f"{path} is not an evenrank model: it is {kind}. {USE_ITS_SCORES}"
            ) from error
        raise EvenrankError(
            f"{path} is damaged, or is not an evenrank model ({error}). "
            f"Write it again with `evenrank train`. {USE_ITS_SCORES}"
        ) from error
    if model is None:
        raise EvenrankError(
            f"{path} has model format {found}, and this evenrank reads up to {FORMAT}. "
            "Upgrade evenrank, or train the model again."
        )
    return model
