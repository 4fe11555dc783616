"""The server's life, from starting its workers to its exit status."""

import asyncio
import contextlib
import signal
from dataclasses import dataclass
from pathlib import Path

from probe_proto.address import Address
from probe_proto.command_line import Exit
from probe_proto.errors import UsageError
from probe_proto.indices import Indices
from probe_proto.tls import Credentials
from probe_server.intake.api_filter import ApiFilter
from probe_server.intake.desk import Desk
from probe_server.intake.pool import Pool
from probe_server.intake.service import Service
from probe_server.report.terminal import Terminal
from probe_server.verdict.outcome import Method

_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class ServerSettings:
    address: Address
    credentials: Credentials | None
    output: Path
    rank_list: Indices
    workers: int
    method: Method
    api_filter: ApiFilter


async def serve(settings: ServerSettings) -> Exit:
    screen = Terminal()
    pool = Pool(settings.workers, settings.method)
    three_way = settings.method.three_way
    desk = Desk(settings.output, settings.rank_list, three_way, settings.api_filter, pool, screen)
    service = Service(desk, pool)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.append, number)
    try:
        await pool.start()
        screen.say(f"listening on {await service.listen(settings.address, settings.credentials)}")
        while not (desk.tick() or signals or desk.failure):
            await asyncio.sleep(_TICK_SECONDS)
        service.stop_accepting()
        if signals and not desk.idle:
            screen.say("finishing the calls that were accepted; signal again to stop at once")
        while not (desk.idle or signals[1:] or desk.failure):
            await asyncio.sleep(_TICK_SECONDS)
        await service.close()
        screen.close()
        if desk.failure:
            with contextlib.suppress(OSError):
                desk.close()
            raise desk.failure
        return desk.close()
    except OSError as error:
        raise UsageError(
            f"cannot go on writing results in {settings.output}: {error.strerror}; make room or "
            "choose another -o. The agents keep the calls that were not acknowledged"
        ) from None
    finally:
        pool.close()
