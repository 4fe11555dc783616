"""Driving a pool of workers with no server around it."""

import asyncio
import json

from probe_proto.stream import Reader


def judge(pool, data, folder="/nonexistent", **keeping):
    keeping = json.dumps({"folder": str(folder), "stamp": "", **keeping}).encode()
    return [pool.judge("job", 0, record, keeping, lambda: None) for record in Reader().feed(data)]


def run_with_pool(pool, scenario):
    async def run():
        try:
            tasks = await pool.start()
            result = await asyncio.wait_for(scenario(), 240)
            assert not any(task.done() for task in tasks) and not pool.waiting
            return result
        finally:
            pool.close()

    return asyncio.run(run())


async def statuses(verdicts):
    return [rows[0].status.value for rows in await asyncio.gather(*verdicts)]
