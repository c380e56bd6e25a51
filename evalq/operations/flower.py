"""Flower, Celery's monitor, on evalq's broker: `evalq flower`."""

import asyncio
import ipaddress
import logging
import os
import re
import signal
from contextlib import suppress
from importlib.util import find_spec

from kombu.exceptions import OperationalError

from evalq_core.errors import InputError
from evalq_core.settings import Settings
from evalq_scheduler.app import App
from evalq_scheduler.redis_broker import RedisBroker
from evalq_workers.logs import log_as_json

log = logging.getLogger(__name__)

TASKS_KEPT = 20_000
_COLUMNS = "name,state,kwargs,retries,received,runtime,uuid"
_LOGIN = re.compile(r"[!-9;-~]+:[ -~]+")


def run_flower(settings: Settings, host: str, port: int) -> None:
    """Serves until SIGTERM or Ctrl-C."""
    login = login_for(host)
    if settings.broker_url is None:
        raise InputError(
            "Flower watches a cluster: set EVALQ_BROKER_URL to redis://HOST:6379/0. "
            "Without a broker, `evalq run` shows its own progress."
        )
    if find_spec("flower") is None:
        raise InputError(
            "Flower comes with the `cluster` extra. From evalq's folder: pip install '.[cluster]'"
        )
    broker = RedisBroker(settings.broker_url)
    broker.ping()
    log_as_json()
    app = App(broker)
    # Flower reads the queues' lengths over a connection of its own.
    app.conf.broker_use_ssl = broker.connection().ssl
    asyncio.run(_serve(app, host, port, login))


def login_for(host: str) -> str | None:
    """EVALQ_FLOWER_AUTH, which only a loopback address may do without."""
    login = os.environ.get("EVALQ_FLOWER_AUTH", "").strip()
    if login and not _LOGIN.fullmatch(login):
        raise InputError("EVALQ_FLOWER_AUTH must look like USER:PASSWORD, in ASCII.")
    if not login and not _is_loopback(host):
        raise InputError(
            f"Flower needs a login to listen on {host or 'every address'}. "
            "Set EVALQ_FLOWER_AUTH to USER:PASSWORD, or leave out --host to stay on this machine."
        )
    return login or None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def _serve(app: App, host: str, port: int, login: str | None) -> None:
    from flower.app import Flower
    from flower.options import options
    from flower.urls import settings

    options.address, options.port = host, port
    options.basic_auth = [login] if login else None
    options.tasks_columns = _COLUMNS
    options.max_tasks = TASKS_KEPT
    options.purge_offline_workers = 3600
    # Revoking tasks or resizing pools behind the database's back would only stall a run.
    options.read_only = True
    flower = Flower(capp=app, options=options, **settings)
    try:
        port = flower.start_http_server()
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Flower cannot listen on {host}, port {port}: {error}. Choose another with --port."
        ) from None
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    flower.events.start()
    flower.update_workers()
    await flower.events.on_enable_events()
    log.info("Flower is at http://%s:%s", f"[{host}]" if ":" in host else host, port)
    await stopping.wait()
    flower.events.stop()
    # Events cost the workers time. Any other Flower turns them on again within seconds.
    with suppress(OperationalError):
        app.control.disable_events()
