"""Driving a pool of workers with no server around it."""

import asyncio

from probe_proto.stream import Reader
from probe_server.diagnosis import Destination
from probe_server.workers.protocol import to_json
from probe_server.workers.worker_handle import Request


def judge(pool, data, folder="/nonexistent", error_data=False):
    options = to_json(Destination(str(folder), "", error_data=error_data))
    return [pool.submit(Request(record, options)) for record in Reader().feed(data)]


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
