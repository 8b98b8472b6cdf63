"""HAProxy in front of replicas: a session keeps to one, whose cache holds its turns."""

import re
import shutil
import signal
import socket
import subprocess
import tempfile
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from k3train.errors import InputError, K3Error

_URL = re.compile(r"(https?)://([A-Za-z0-9][A-Za-z0-9._-]*|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?(?:/v1)?/?")
# HAProxy multiplies an id by 4,096 to place its points on the ring, in 32 bits.
_IDS = 2**20 - 1

_CONFIG = """\
# Written by k3train fleet, for HAProxy 2.6 or newer.
global
    maxconn 2000
    # A session is looked for in this much of a request, and only one that fits can be sent again.
    tune.bufsize 262144

defaults
    mode http
    # A connection that was kept open to a replica that has died would fail the next request.
    option http-server-close
    option abortonclose
    timeout connect 2s
    timeout http-request 60s
    timeout http-keep-alive 75s
    timeout client 1h
    timeout server 1h
{errors}
frontend fleet
    bind {bind}
    option http-buffer-request
    acl has_session var(txn.session) -m found
    http-request set-var(txn.session,ifnotempty) req.fhdr(x-session-id)
    # HAProxy cannot read most characters that are escaped by their number, so each such escape is undone.
    http-request set-var(req.json) 'req.body,regsub("(\\x5c)u","\\1n",g)' if !has_session
{sessions}\
    default_backend replicas

backend replicas
    # A session's primary is the nearest replica on the ring, and its secondary the nearest after that.
    balance hash var(txn.session)
    hash-type consistent
    option redispatch 1
    retries 2
    retry-on conn-failure empty-response 503
    option httpchk GET /health
    http-response set-header x-replica %s
    # Each replica has many points on the ring, so its sessions have their secondaries all over the fleet.
    default-server check inter 1s fall 2 rise 1 weight 64 observe layer4 error-limit 1 on-error mark-down
"""
_SESSION = (
    "    http-request set-var(txn.session,ifnotempty) var(req.json),json_query('$.{}') if !has_session{}\n"
)
_FAILED = '{"error":{"message":"No replica answered.","type":"server_error","param":null,"code":null}}'


def _sessions() -> str:
    """With no name, a conversation is known by the text of its first user's message, among the first four."""
    lines = [_SESSION.format(field, "") for field in ("prompt_cache_key", "user")]
    for message in (f"messages[{number}]" for number in range(4)):
        is_users = f" {{ var(req.json),json_query('$.{message}.role') -m str user }}"
        lines += [_SESSION.format(f"{message}.content{at}", is_users) for at in ("", "[0].text", "[1].text")]
    return "".join(lines)


class Replica(NamedTuple):
    host: str
    port: int
    is_secure: bool

    @classmethod
    def at(cls, url: str) -> "Replica":
        found = _URL.fullmatch(url)
        if not found or not 0 < (port := int(found[3] or (443 if found[1] == "https" else 80))) < 2**16:
            raise InputError(f"{url!r} is not a replica's URL, such as http://10.0.0.1:8000/v1")
        return cls(found[2].lower(), port, found[1] == "https")

    @property
    def name(self) -> str:
        return f"{self.host.strip('[]')}:{self.port}"


def haproxy_config(urls: Sequence[str], bind: str) -> str:
    """A replica's place on the ring follows from its address, so adding one moves no others' sessions."""
    replicas, lines, taken = sorted(map(Replica.at, urls)), [], set[int]()
    if len({replica.name for replica in replicas}) < len(replicas):
        raise InputError("A replica is given twice.")
    for replica in replicas:
        number = zlib.crc32(replica.name.encode()) % _IDS + 1
        while number in taken:
            number = number % _IDS + 1
        taken.add(number)
        host = replica.host.strip("[]")
        tls = f" ssl verify required ca-file @system-ca sni str({host}) check-sni {host}" * replica.is_secure
        lines.append(f"    server {replica.name} {replica.name} id {number}{tls}\n")
    errors = "".join(
        f"    http-error status {x} content-type application/json string '{_FAILED}'\n"
        for x in (502, 503, 504)
    )
    return _CONFIG.format(bind=bind, errors=errors, sessions=_sessions()) + "".join(lines)


def run_haproxy(urls: Sequence[str], listener: socket.socket) -> None:
    """Until a signal, at which it finishes the requests that have come."""
    if not (program := shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")):
        raise InputError("fleet needs HAProxy 2.6 or newer, as from `apt-get install haproxy`.")
    with tempfile.NamedTemporaryFile("w", suffix=".cfg") as file:
        file.write(haproxy_config(urls, f"fd@{listener.fileno()}"))
        file.flush()
        with listener:
            # In a session of its own, as Ctrl-C would stop it at once.
            haproxy = subprocess.Popen(
                [program, "-db", "-f", file.name], pass_fds=[listener.fileno()], start_new_session=True
            )
        stops = [signal.SIGTERM, signal.SIGUSR1]
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: haproxy.send_signal(stops.pop() if stops else signal.SIGKILL))
        if haproxy.wait() and len(stops) == 2:
            raise K3Error(f"HAProxy ended with code {haproxy.returncode}. Its own message is above.")
