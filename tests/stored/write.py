"""Write one of each file that evenrank stores, from generated data, into the current folder.

Run it with the release whose files are to be kept: `python write.py ENGINE_URL`. It builds an
index called stored-people, and deletes it.
"""

import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import URLError
from urllib.request import Request, urlopen

import lightgbm
import numpy as np
import pandas as pd

from reranker.models import load_model

INDEX = "stored-people"
SKILLS = ["python", "java", "sql", "cloud", "design", "sales"]
QUERIES = [f"{a} {b}" for a in SKILLS for b in SKILLS if a < b]
MODELS = {
    "deltr": ["--protected", "female"],
    "categories": ["--protected", "female", "--gamma", "100"],
    "category-trees": ["--method", "lightgbm"],
    "imported": ["--from-lightgbm", "booster.txt"],
}
COMMAND = [sys.executable, "-m", "reranker.cli"]


def evenrank(*arguments):
    subprocess.run([*COMMAND, *arguments], check=True)


def call(url, body=None, method=None):
    data = body and json.dumps(body).encode()
    with urlopen(Request(url, data, {"Content-Type": "application/json"}, method=method)) as reply:
        return json.load(reply)


def write_people_and_judgments(rng):
    people = pd.DataFrame({"id": range(80), "gender": rng.choice(["female", "male"], 80)})
    people["years"] = rng.integers(0, 15, 80)
    knows = [list(rng.choice(SKILLS, 2, replace=False)) for _ in range(80)]
    repeats = rng.integers(1, 4, 80) + (people["gender"] == "male")
    people["summary"] = [" ".join(words * n) for words, n in zip(knows, repeats, strict=True)]
    people.to_csv("people.csv", index=False)
    judged = [
        (query, number, matches + (people["years"][number] > 9))
        for query in QUERIES
        for number, words in enumerate(knows)
        if (matches := len(set(words) & set(query.split())))
    ]
    pd.DataFrame(judged, columns=["query", "docno", "label"]).to_csv("judged.csv", index=False)


def write_categories_and_booster():
    """A column of words, and a booster that splits on it."""
    table = pd.read_csv("table.csv")
    table["level"] = pd.cut(table["years"], [-1, 4, 9, 20], labels=["junior", "mid", "senior"])
    table.to_csv("categories.csv", index=False)
    rows = lightgbm.Dataset(table[["engine_score", "level"]], table["label"])
    options = {"num_leaves": 4, "min_data_per_group": 5, "verbose": -1}
    lightgbm.train(options, rows, 5).save_model("booster.txt")


def write_predictions():
    table = pd.read_csv("categories.csv").head(60)
    columns = {}
    for name in MODELS:
        model = load_model(f"model-{name}.json")
        features = {feature: table[feature].to_numpy() for feature in model.feature_names}
        columns[f"{name} score"] = scores = model.predict(features, {"group": list(table["group"])})
        columns[f"{name} relevance"] = model.relevance(scores)
    Path("categories.csv").unlink()
    table[["level"]].assign(**columns).to_csv("predictions.csv", index=False, float_format="%.12g")


def write_log_and_clicks(engine, settings, rng):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, admin = a.getsockname()[1], b.getsockname()[1]
    serving = settings.replace("9280", f"{port}\nadmin_port = {admin}")
    Path("serving.toml").write_text(serving.replace("http://127.0.0.1:9200", engine))
    clicks = []
    with subprocess.Popen([*COMMAND, "serve", "--config", "serving.toml"]) as proxy:
        try:
            for _ in range(600):
                try:
                    urlopen(f"http://127.0.0.1:{admin}/ready").close()
                    break
                except URLError:
                    time.sleep(0.5)
            bodies = [{"query": {"match": {"summary": query}}} for query in QUERIES]
            for body in [*bodies, bodies[0] | {"from": 10}]:
                answer = call(f"http://127.0.0.1:{port}/{INDEX}/_search", body)
                clicks += [
                    {
                        "action_name": "click",
                        "query_id": answer["ext"]["ubi"]["query_id"],
                        "event_attributes": {"object": {"object_id": hit["_id"]}},
                    }
                    for hit in answer["hits"]["hits"]
                    if rng.random() < hit["_source"]["years"] / 30
                ]
        finally:
            proxy.terminate()
    Path("serving.toml").unlink()
    Path("clicks.jsonl").write_text("".join(json.dumps(click) + "\n" for click in clicks))
    [log] = Path("log").iterdir()
    log.rename("log/impressions-1.jsonl")  # its own name has the machine's in it


def main(engine):
    rng = np.random.default_rng(0)
    write_people_and_judgments(rng)
    evenrank("index", "people.csv", "--index", INDEX, "--group", "gender", "--url", engine)
    built = call(f"{engine}/{INDEX}")
    try:
        Path("index.json").write_text(json.dumps(built, indent=1) + "\n")
        evenrank("init", "--index", INDEX, "--group", "gender", "--url", engine)
        settings = Path("evenrank.toml").read_text()
        settings = re.sub(r"(?m)^(# )?window = \d+", "window = 20", settings)
        Path("evenrank.toml").write_text(settings)
        evenrank("features", "judged.csv", "--out", "table.csv")
        Path("judged.csv").unlink()
        write_categories_and_booster()
        for name, options in MODELS.items():
            table = "table.csv" if name == "deltr" else "categories.csv"
            evenrank("train", table, "--out", f"model-{name}.json", *options)
        Path("booster.txt").unlink()
        write_predictions()
        settings = settings.replace('# model = "model.json"', 'model = "model-deltr.json"')
        settings = re.sub(r"(?m)^# (\[log\]\n)# path = .*", r'\1path = "log"', settings)
        settings = settings.replace(engine, "http://127.0.0.1:9200")
        write_log_and_clicks(engine, settings, rng)
        Path("evenrank.toml").unlink()  # so that these read the stored files alone
        evenrank("audit", "table.csv", "--json", "audit-of-table.json")
        evenrank("audit", "log", "--json", "audit-of-log.json")
        learn = ["clicks", "log", "clicks.jsonl", "--out", "click-table.csv"]
        evenrank(*learn, "--propensities", "attention.json")
        Path("evenrank.toml").write_text(settings)
    finally:
        call(f"{engine}/{next(iter(built))}", method="DELETE")


if __name__ == "__main__":
    main(sys.argv[1])
