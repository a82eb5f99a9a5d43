"""`evenrank cluster up|status|down`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It runs in Docker where Docker answers; EVENRANK_ENGINE=native|docker chooses."
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    up = actions.add_parser("up", help="start it, wait until it is ready, and leave it running")
    up.add_argument("--port", type=int, help="on 127.0.0.1 (default: 9200)")
    up.add_argument("--version", help="3.5.0 (the default) or 2.19.1")
    actions.add_parser("status", help="say where it runs; the exit code is 0 only if it is ready")
    actions.add_parser("down", help="stop it, and keep its data")


def run(arguments: argparse.Namespace) -> int:
    from reranker.launcher import cluster
    from reranker.launcher.node import is_ready, url_of

    if arguments.action == "down":
        stopped = cluster.down()
        print(f"Stopped OpenSearch ({stopped.where})." if stopped else "OpenSearch is not running.")
        return 0
    if arguments.action == "up":
        cluster.up(arguments.port, arguments.version)
    running = cluster.status()
    if running is None:
        print("OpenSearch is not running. Start it with `evenrank cluster up`.")
        return 1
    if running.port is None or not is_ready(running.port):
        print(f"OpenSearch {running.version} is not ready yet ({running.where}).")
        return 1
    print(f"OpenSearch {running.version} is running at {url_of(running.port)} ({running.where}).")
    return 0
