"""Runs a worker in a child process, and ends every worker of the job in the same way.

A thread could not do this: the frameworks hang or abort the process when a peer goes, and native code
that holds the interpreter's lock through a long save would stop its heartbeat.
"""

import ctypes
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType
from typing import NoReturn

from tfmp.distributed.connection import Connection
from tfmp.distributed.joining import Connections, join
from tfmp.distributed.membership import Membership
from tfmp.distributed.process_group import ProcessGroup
from tfmp.errors import DivergedError, HardwareError, StoppedError, TfmpError, explaining_system_errors
from tfmp.signals import heeding_interrupts, stop_signals
from tfmp.watchdog import end_hangs_with

_PR_SET_PDEATHSIG = 1
_BEAT_SECONDS = 0.5
_WARNING_SECONDS = 2.0
_PARTING_SECONDS = 2.0
_BUG = 1


@dataclass(frozen=True)
class Ending:
    code: int
    message: str = ""
    is_certain: bool = True  # a crash is not: it may only follow from another worker's loss


_INTERRUPTED = Ending(StoppedError.exit_code, "Stopped by a signal. Run the same command to go on.")


def run_as_worker(
    member: Membership, model_dir: Path, timeout: float, work: Callable[[ProcessGroup], object]
) -> Ending:
    """Call it before a framework loads or a thread starts, since it forks."""
    training, supervising = join(member, model_dir, timeout)
    from_child, to_parent = map(Connection, socket.socketpair())
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())  # until each side is ready for them
    child = os.fork()
    for connection in (*training.values(), to_parent) if child else (*supervising.values(), from_child):
        connection.close()
    if not child:
        _serve(work, ProcessGroup(member, training), to_parent)
    return _Supervisor(member.index, timeout, child, from_child, supervising).run()


def _serve(work: Callable[[ProcessGroup], object], process_group: ProcessGroup, parent: Connection) -> NoReturn:
    try:
        os.setsid()  # so that Ctrl-C comes once, through the supervisor
        if sys.platform == "linux":  # a killed supervisor must not leave this on the GPU
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        end_hangs_with(lambda error: parent.send(asdict(_failure(error, process_group))))
        ending = _outcome(work, process_group)
        if ending:
            parent.send(asdict(ending))
        parent.receive()  # stays until it is ended, or the other workers' frameworks would see a loss
    finally:
        os._exit(_BUG)


def _outcome(work: Callable[[ProcessGroup], object], process_group: ProcessGroup) -> Ending | None:
    """None for what all workers reach together: the chief announces that, once it has finished writing."""
    try:
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
            with explaining_system_errors(), heeding_interrupts():
                work(process_group)
        finally:
            for number in stop_signals():
                signal.signal(number, signal.SIG_IGN)
    except (StoppedError, DivergedError) as error:
        return Ending(error.exit_code, str(error)) if process_group.is_chief else None
    except TfmpError as error:
        return _failure(error, process_group)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception:
        return Ending(_BUG, f"Worker {process_group.index} failed.\n{traceback.format_exc()}", is_certain=False)
    return Ending(0) if process_group.is_chief else None


def _failure(error: TfmpError, process_group: ProcessGroup) -> Ending:
    return Ending(
        error.exit_code, str(error) if process_group.is_chief else f"On worker {process_group.index}: {error}"
    )


def _lost(index: int, how: str, is_certain: bool = True) -> Ending:
    remedy = "Run the same command on every machine to go on from the last checkpoint"
    return Ending(HardwareError.exit_code, f"Worker {index} was lost: {how}. {remedy}.", is_certain)


class _Supervisor:
    """The others tell the chief's what they see, and it decides; unless it is the one that is lost."""

    def __init__(self, index: int, timeout: float, child: int, from_child: Connection, peers: Connections) -> None:
        self._index, self._timeout, self._peers = index, timeout, peers
        self._child: int | None = child
        self._from_child: Connection | None = from_child
        self._is_frozen = self._was_interrupted = False
        self._last_heard = dict.fromkeys(peers, time.monotonic())
        self._last_beat = 0.0
        self._warnings: list[tuple[float, Ending]] = []
        self._ending: Ending | None = None

    def run(self) -> Ending:
        for number in stop_signals():
            signal.signal(number, self._pass_on)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
        for connection in self._peers.values():
            connection.set_timeout(self._timeout)
        try:
            while self._ending is None:
                self._beat()
                self._listen()
                self._check_child()
                self._judge()
            self._tell_peers(asdict(self._ending))
            if self._index == 0:
                self._let_peers_go()
            return self._ending
        finally:
            child, self._child = self._child, None
            if child:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)

    def _pass_on(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self._was_interrupted:
            self._report(_INTERRUPTED)
        elif self._child:
            with suppress(ProcessLookupError):
                os.kill(self._child, signal.SIGTERM)
        self._was_interrupted = True

    def _tell_peers(self, message: object) -> None:
        for connection in self._peers.values():
            with suppress(OSError):  # reading from it will show the loss
                connection.send(message)

    def _beat(self) -> None:
        if not self._is_frozen and time.monotonic() - self._last_beat >= _BEAT_SECONDS:
            self._last_beat = time.monotonic()
            self._tell_peers(None)

    def _listen(self) -> None:
        connections = [*self._peers.values(), *([self._from_child] if self._from_child else [])]
        ready = select.select(connections, [], [], _BEAT_SECONDS)[0]
        for index, connection in self._peers.items():
            if connection in ready:
                try:
                    message = connection.receive()
                except (OSError, ValueError):
                    self._note(_lost(index, "its connection closed"))
                    continue
                self._last_heard[index] = time.monotonic()
                if message:
                    self._note(Ending(**message))
        if self._from_child and self._from_child in ready:
            try:
                self._report(Ending(**self._from_child.receive()))
            except (OSError, ValueError):  # it has died, and `_check_child` will say how
                self._from_child = None

    def _check_child(self) -> None:
        if not self._child:
            return
        changed, status = os.waitpid(self._child, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if not changed:
            return
        self._is_frozen = os.WIFSTOPPED(status)
        if os.WIFSIGNALED(status) or os.WIFEXITED(status):
            self._child, code = None, os.waitstatus_to_exitcode(status)
            how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            self._report(_lost(self._index, f"its process {how}", is_certain=code == -signal.SIGKILL))

    def _report(self, ending: Ending) -> None:
        if self._index == 0:
            self._note(ending)
        else:
            self._tell_peers(asdict(ending))

    def _note(self, ending: Ending) -> None:
        if ending.is_certain:
            self._ending = self._ending or ending
        else:
            self._warnings.append((time.monotonic(), ending))

    def _judge(self) -> None:
        quietest = min(self._last_heard, key=self._last_heard.__getitem__)
        if time.monotonic() - self._last_heard[quietest] > self._timeout:
            self._note(_lost(quietest, f"it gave no sign of life for {self._timeout:g} s (`train.worker_timeout`)"))
        elif self._warnings and self._last_heard[quietest] > self._warnings[0][0] + _WARNING_SECONDS:
            # All have been heard from since, so the crash is the cause. A death explains another's exception.
            worst = max((ending for _, ending in self._warnings), key=lambda ending: ending.code)
            self._note(Ending(worst.code, worst.message))

    def _let_peers_go(self) -> None:
        """They end first, since JAX aborts a worker that outlives its chief."""
        remaining, deadline = list(self._peers.values()), time.monotonic() + _PARTING_SECONDS
        while remaining and (seconds := deadline - time.monotonic()) > 0:
            for connection in select.select(remaining, [], [], seconds)[0]:
                with suppress(OSError):
                    if connection.socket.recv(2**16):
                        continue
                remaining.remove(connection)
