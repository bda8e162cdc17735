"""What the training processes tell each other, host to host. All must make the same calls in the same order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfmp.distributed.joining import Connections
from tfmp.distributed.listeners import limit_listeners, open_gate, own_addresses
from tfmp.distributed.membership import Address, Membership
from tfmp.errors import InputError

_MOST_DIFFERENCES = 5


class ProcessGroup:
    """With no arguments, a process on its own. No call has a time limit: the supervisor watches for losses."""

    def __init__(self, member: Membership | None = None, connections: Connections | None = None) -> None:
        self.size, self.index = (member.workers, member.index) if member else (1, 0)
        self.is_chief = self.index == 0
        self._member = member
        self._connections = connections or {}
        self._server_port: int | None = None

    def gather(self, value: Any = None) -> list[Any]:
        """Waits for every worker, and returns their JSON values in order."""
        if not self.is_chief:
            self._connections[0].send(value)
            return self._connections[0].receive()
        values = [value, *(connection.receive() for connection in self._connections.values())]
        for connection in self._connections.values():
            connection.send(values)
        return values

    def collect(self, arrays: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
        """The chief gets each other worker's, in order. All give the same names and shapes."""
        if self.is_chief:
            return [
                {name: connection.receive_like(arrays[name]) for name in sorted(arrays)}
                for _, connection in sorted(self._connections.items())
            ]
        for name in sorted(arrays):
            self._connections[0].send_array(arrays[name])
        return []

    def wait_for_all(self) -> None:
        self.gather()

    def from_chief(self, value: Any) -> Any:
        return self.gather(value if self.is_chief else None)[0]

    def require_same(self, facts: Mapping[str, Any], remedy: str) -> None:
        ours, *others = self.gather(facts)
        for index, theirs in enumerate(others if self.is_chief else (), 1):
            differences = [
                f"{name} is {theirs.get(name)} there and {value} on the chief"
                for name, value in ours.items()
                if theirs.get(name) != value
            ]
            if differences:
                raise InputError(f"Worker {index} differs: {'; '.join(differences[:_MOST_DIFFERENCES])}. {remedy}")
        self.wait_for_all()

    def server_addresses(self) -> tuple[str, ...]:
        """For each worker, where the framework's own server can listen, and be reached by the workers alone."""
        assert self._member is not None
        host = self._member.coordinator.host if self.is_chief else self._connections[0].socket.getsockname()[0]
        self._server_port = open_gate(self._all_addresses())
        return tuple(self.gather(str(Address(host, self._server_port))))

    def close_ports(self) -> None:
        """Once all have connected. The framework's server takes no new call, and other listeners only a worker's."""
        limit_listeners(self._all_addresses(), self._server_port)

    def _all_addresses(self) -> set[str]:
        return {address for worker in self.gather(own_addresses()) for address in worker}
