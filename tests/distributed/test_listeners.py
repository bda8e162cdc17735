"""Listeners as a library makes them, in a private network."""

import json

import pytest

from tests.namespace import private_network

pytestmark = pytest.mark.waits
SET_UP = """
import json, os, socket, subprocess
from tests.listeners import callers_by_port
from tfmp.distributed import listeners

def callers(server):
    return callers_by_port([os.getpid()])[server.getsockname()[1]]
"""


def printed(script):
    with private_network() as start:
        out, err = start("-c", SET_UP + script).communicate(timeout=60)
    assert out, err
    return json.loads(out), err


def test_a_server_behind_the_gate_never_hears_a_stranger_and_later_nobody_new():
    script = """
port = listeners.open_gate(["10.1.2.3", "fd00::1", *listeners.own_addresses()])
server = listeners.listen(port, reuse_port=True)
at_first = callers(server)
worker = socket.create_connection(("127.0.0.1", port))
*_, (accepted, _) = (server.accept() for _ in range(2))
listeners.limit_listeners(listeners.own_addresses(), port)
worker.sendall(b"still connected")
print(json.dumps([at_first, callers(server), accepted.recv(99).decode()]))
"""
    assert printed(script) == ([["127.0.0.1"], [], "still connected"], "")


def test_every_other_listener_takes_only_the_workers_addresses_and_all_that_they_send():
    script = """
servers = [socket.create_server(("127.0.0.1", 0)), listeners.listen(0)]
before = [callers(server) for server in servers]
servers.append(socket.create_server(("", 0)))
listeners.limit_listeners(listeners.own_addresses())
worker = socket.create_connection(("127.0.0.1", servers[2].getsockname()[1]))
worker.sendall(bytes(9999))
size = len(servers[2].accept()[0].recv(9999, socket.MSG_WAITALL))
print(json.dumps([before, [callers(server) for server in servers], size]))
"""
    assert printed(script)[0] == [[["127.0.0.1", "127.0.0.2"]] * 2, [["127.0.0.1"]] * 3, 9999]


def test_every_word_of_an_ipv6_address_counts():
    script = """
addresses = ["fd00::1", "fd00::2", "fd01::1", "fd00:0:1::1"]
if any(subprocess.call(["ip", "address", "add", each, "dev", "lo", "nodad"]) for each in addresses):
    print(json.dumps(None))
    raise SystemExit
server = listeners.listen(0)
listeners.limit_listeners(["127.0.0.1", "fd02::9", "fd00::1"])

def gets_through(source):
    with socket.socket(socket.AF_INET6) as caller:
        caller.settimeout(0.2)
        caller.bind((source, 0))
        return caller.connect_ex(("::1", server.getsockname()[1])) == 0

print(json.dumps(list(filter(gets_through, addresses))))
"""
    if (admitted := printed(script)[0]) is None:
        pytest.skip("this kernel has no IPv6")
    assert admitted == ["fd00::1"]


def test_a_port_that_cannot_be_limited_is_named_and_still_works():
    script = """
port = listeners.open_gate([f"10.0.{n // 256}.{n % 256}" for n in range(2000)])  # more than a filter holds
print(json.dumps([port, callers(listeners.listen(port, reuse_port=True))]))
"""
    (port, admitted), log = printed(script)
    assert admitted == ["127.0.0.1", "127.0.0.2"]
    assert f"warning: Port {port} is open to all" in log
