"""Writes scalars for TensorBoard, with no need of TensorFlow."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter


class EventFile:
    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        self._write(file_version="brain.Event:2")
        # Tells TensorBoard to forget the steps that a killed run logged past its last checkpoint.
        self._write(step=first_step, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [summary_pb2.Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(step=step, summary=summary_pb2.Summary(value=values))

    def _write(self, **fields: Any) -> None:
        with self._path.open("ab") as stream:
            RecordWriter(stream).write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
