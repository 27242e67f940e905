"""Classify files concurrently: python examples/with_asyncio.py HOST:PORT FILE..."""

import asyncio
import sys

from lungserve import AsyncClient


async def main(url: str, *paths: str) -> None:
    async with AsyncClient(url) as client:
        await client.wait_until_ready(timeout_s=60)
        calls = [client.predict(path, thresholds={"ill": (0.1, 0.9)}) for path in paths]
        for prediction in await asyncio.gather(*calls):
            print(prediction.path, prediction.modality, prediction.label)


asyncio.run(main(*sys.argv[1:]))
