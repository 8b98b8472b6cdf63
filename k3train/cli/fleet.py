"""Put HAProxy in front of several servers, so that each session keeps to one.

A session is the header X-Session-Id, or else the field prompt_cache_key or user, or else a conversation's
opening. If its replica fails, it goes to a second one, which differs from session to session.
"""

import argparse
import re

from k3train.cli import arguments
from k3train.console import log
from k3train.errors import InputError

EXAMPLE = "k3train fleet http://10.0.0.1:8000/v1 http://10.0.0.2:8000/v1 --port 8080"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("urls", nargs="+", metavar="URL", help="of a replica, as OpenAI's client takes it")
    arguments.add_address(parser, 8080)
    parser.add_argument("--print", action="store_true", help="print HAProxy's config, and start nothing")


def run(args: argparse.Namespace) -> None:
    from k3train.serve.fleet import haproxy_config, run_haproxy
    from k3train.serve.listening import address_of, listen

    if not re.fullmatch(r"[A-Za-z0-9:._-]+", args.host):
        raise InputError(f"--host: {args.host!r} is not a name or an address")
    config = haproxy_config(args.urls, f"{args.host}:{args.port}")
    if args.print:
        return print(config, end="")
    listener = listen(args.host, args.port)
    log.info(f"The fleet of {len(args.urls)} is at http://{address_of(listener)}/v1")
    run_haproxy(args.urls, listener)
