from reranker.cli import program

raise SystemExit(program())
