"""Recognise the files of other libraries' models, to say what to do with them. None is parsed."""

import re

LIGHTGBM = "a LightGBM booster"

# What each kind of file holds near its start.
_SIGNATURES = {
    LIGHTGBM: rb"\A(\xef\xbb\xbf)?tree\r?\nversion=",
    "a LightGBM booster's JSON dump": rb'\A\s*\{\s*"name":\s*"tree"',
    "an XGBoost model": rb'\A\s*\{.{0,20}learner|\Abinf|\A\s*\[\s*"?\s*\{\s*\\?"nodeid',
    "a CatBoost model": rb'\ACBM1|"oblivious_trees"|"features_info"',
    "a RankLib model": rb"\A## \w|\A<ensemble>",
    "a Python pickle, which evenrank never loads since it can run code": rb"\A\x80[\x02-\x05]",
    "a zip archive, as PyTorch, Keras and skops write": rb"\APK\x03\x04",
    "an ONNX model": rb"\A\x08.\x12.{0,40}(onnx|pytorch|Onnx)",
}

USE_ITS_SCORES = (
    "Any model's scores can be used: put them in a table's `score` column for `evenrank rerank` "
    "and `evenrank audit`, or send them to the proxy's rerank endpoint. A LightGBM model can also "
    "be imported: write it with booster.save_model('booster.txt'), then run "
    "`evenrank train TABLE --from-lightgbm booster.txt --out model.json`."
)


def kind_of_model(content: bytes) -> str | None:
    """What a file seems to be, in words that follow "It is"; None if it is not recognised."""
    for kind, signature in _SIGNATURES.items():
        if re.search(signature, content[:4096], re.DOTALL):
            return kind
    return None
