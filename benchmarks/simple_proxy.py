"""The peer for serving: fetch 100 whole hits, reorder them with the same solver, cut the page."""

import sys

import aiohttp
import msgspec
import numpy as np
import uvloop
from aiohttp import web

from reranker import FairExposure


async def application(engine: str) -> web.Application:
    session, policy, rng = aiohttp.ClientSession(engine), FairExposure(), np.random.default_rng()

    async def search(request: web.Request) -> web.Response:
        body = {**await request.json(), "size": 100}
        plain = {"Accept-Encoding": "identity"}
        async with session.post(request.path, json=body, headers=plain) as reply:
            response = msgspec.json.decode(await reply.read())
        hits = response["hits"]["hits"]
        plan = policy.solve([h["_score"] for h in hits], [h["_source"]["group"] for h in hits])
        response["hits"]["hits"] = [hits[at] for at in plan.sample(rng)[:10]]
        return web.Response(body=msgspec.json.encode(response), content_type="application/json")

    app = web.Application()
    app.router.add_post("/{index}/_search", search)
    return app


if __name__ == "__main__":
    web.run_app(
        application(sys.argv[1]),
        host="127.0.0.1",
        port=int(sys.argv[2]),
        access_log=None,
        loop=uvloop.new_event_loop(),
    )
