"""Connects every worker to the chief, and nobody else."""

import select
import socket
import time
from contextlib import suppress
from pathlib import Path

from tfmp.distributed.connection import Connection
from tfmp.distributed.listeners import listen
from tfmp.distributed.membership import Address, Membership
from tfmp.distributed.secret import new_secret, read_secret, secret_file
from tfmp.errors import HardwareError, InputError
from tfmp.logs import log

JOIN_SECONDS = 300
_GREETING_SECONDS = 5
_RETRY_SECONDS = 0.2
_PURPOSES = ("training", "supervising")

Connections = dict[int, Connection]  # by the index of the worker at the other end


def join(member: Membership, model_dir: Path, patience: float) -> tuple[Connections, Connections]:
    """Links for the training process, and links for its supervisor. Returns once all workers are there.

    `patience` is how long the chief's secret may take to show in `model_dir`.
    """
    deadline, file = time.monotonic() + JOIN_SECONDS, secret_file(model_dir, member.coordinator.port)
    connections = (
        _admit_all(member, file, deadline) if member.index == 0 else _call_chief(member, file, deadline, patience)
    )
    for connection in connections.values():
        connection.set_timeout(0)
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    training, supervising = (
        {index: connection for (index, purpose), connection in sorted(connections.items()) if purpose == wanted}
        for wanted in _PURPOSES
    )
    return training, supervising


def _admit_all(member: Membership, file: Path, deadline: float) -> dict[tuple[int, str], Connection]:
    try:
        server = listen(member.coordinator.port)
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {member.coordinator.port}: {error.strerror}. Choose another with --coordinator, "
            "and check that only one worker has the index 0."
        ) from error
    log.info(f"Workers:   {member.workers}, from {member.source}; waiting for them at {member.coordinator}")
    expected = {(index, purpose) for index in range(1, member.workers) for purpose in _PURPOSES}
    connections: dict[tuple[int, str], Connection] = {}
    strangers: set[str] = set()
    with server, new_secret(file) as secret:
        server.settimeout(1)
        while missing := sorted({index for index, _ in expected - set(connections)}):
            if time.monotonic() > deadline:
                raise HardwareError(
                    f"Worker(s) {', '.join(map(str, missing))} did not join within {JOIN_SECONDS} s. "
                    f"Check their logs, and that they can reach {member.coordinator} and share {file.parent}."
                )
            with suppress(OSError):  # nobody called, or the caller has gone
                stream, (host, *_) = server.accept()
                connection = Connection(stream)
                connection.set_timeout(_GREETING_SECONDS)
                if not connection.authenticate(secret, is_chief=True):
                    connection.close()
                    if host not in strangers:
                        strangers.add(host)
                        log.warning(f"Refused a call from {host.removeprefix('::ffff:')}, which did not have {file}.")
                    continue
                greeting = connection.receive()
                key, count = (greeting["index"], greeting["purpose"]), greeting["workers"]
                if count != member.workers or key in connections or key not in expected:
                    _refuse(member, key[0], count, [connection, *connections.values()])
                connections[key] = connection
    for connection in connections.values():
        with suppress(OSError):  # its supervisor will find it lost
            connection.send({"refusal": None})
    return connections


def _refuse(member: Membership, index: int, count: int, connections: list[Connection]) -> None:
    problem = f"Two workers have the index {index}"
    if count != member.workers:
        problem = f"Worker {index} counts {count} workers, and the chief {member.workers}"
    refusal = f"{problem}. Give all the same --num_workers, and each its own --worker_index."
    for connection in connections:
        with suppress(OSError):
            connection.send({"refusal": refusal})
    raise InputError(refusal)


def _call_chief(member: Membership, file: Path, deadline: float, patience: float) -> dict[tuple[int, str], Connection]:
    connections = {}
    try:
        for purpose in _PURPOSES:
            connections[0, purpose] = _authenticated(member, file, deadline, patience)
            connections[0, purpose].send({"index": member.index, "purpose": purpose, "workers": member.workers})
        for connection in connections.values():
            if refusal := connection.receive()["refusal"]:
                raise InputError(refusal)
    except OSError as error:
        raise HardwareError(
            f"Worker {member.index} could not join the chief at {member.coordinator}: {error}. Check the chief's "
            f"log, that it starts within {JOIN_SECONDS} s of the others, and that no firewall is in the way."
        ) from error
    return connections


def _authenticated(member: Membership, file: Path, deadline: float, patience: float) -> Connection:
    connection = _connect(member.coordinator, deadline)
    gives_up = time.monotonic() + patience
    while True:
        connection.set_timeout(JOIN_SECONDS + _GREETING_SECONDS)
        select.select([connection], [], [], JOIN_SECONDS)  # the chief speaks first, and has written its secret by then
        if (secret := read_secret(file)) and connection.authenticate(secret, is_chief=False):
            return connection
        connection.close()
        if time.monotonic() > gives_up:
            raise InputError(
                f"Worker {member.index} cannot read the secret of the chief at {member.coordinator} from {file}. "
                "Put `model_dir` on a file system that all workers share, and run them as one user."
            )
        time.sleep(_RETRY_SECONDS)
        connection = _connect(member.coordinator, deadline)


def _connect(address: Address, deadline: float) -> Connection:
    while True:
        try:
            return Connection(socket.create_connection((address.host, address.port), _GREETING_SECONDS))
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_SECONDS)
