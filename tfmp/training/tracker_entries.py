"""A run's entry in each tracker, through that tracker's own client. Only `tracker_process.py` loads this."""

import json
import os
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tfmp.checkpoints.stored_settings import setting_text
from tfmp.files import write_atomically

Identity = tuple[str, int, float | None]
_MLFLOW_METRICS_A_CALL, _MLFLOW_PARAMS_A_CALL = 1000, 100


@dataclass(frozen=True)
class Point:
    kind: str
    step: int
    time: float
    scalars: dict[str, float]

    @property
    def identity(self) -> Identity:
        """A step that is trained again after a kill is the same point, unless its loss has come out otherwise."""
        return self.kind, self.step, self.scalars.get(f"{self.kind}/loss")


@dataclass(frozen=True)
class Source:
    """The run that is reported, and its note of which entry is its own."""

    folder: Path
    tracker: str
    settings: dict[str, Any]
    say: Callable[[str, str], None]

    def file(self, suffix: str) -> Path:
        return self.folder / "trackers" / f"{self.tracker}{suffix}"

    def stored_id(self) -> str | None:
        """A run that has moved keeps its entry, and a copy must not write into the original's."""
        note = self.file(".json")
        if not note.exists():
            return None
        try:
            stored = json.loads(note.read_bytes())
            entry_id, original = str(stored["id"]), Path(stored["folder"]) / note.relative_to(self.folder)
        except (ValueError, KeyError, TypeError):
            self.say("warning", f"{note} is damaged, so the run gets a new entry with its whole history.")
            return None
        if os.access(original, os.R_OK) and not original.samefile(note) and entry_id in original.read_text("utf-8"):
            self.say("warning", f"This run is a copy of {stored['folder']}, so it gets an entry of its own.")
            return None
        return entry_id

    def store_id(self, entry_id: str) -> None:
        write_atomically(self.file(".json"), json.dumps({"id": entry_id, "folder": str(self.folder)}))

    def note_lost(self, entry_id: str) -> None:
        self.say("warning", f"Its entry {entry_id} is deleted or missing, so a new one gets the run's whole history.")


class Entry(Protocol):
    known: set[Identity]  # the points that it had when it was opened

    def describe(self, facts: dict[str, Any]) -> None: ...

    def add(self, points: Sequence[Point]) -> None: ...

    def finish(self, ending: str) -> None: ...


class MlflowEntry:
    def __init__(self, source: Source) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # the caller retries, and says so
        import mlflow

        self._client = mlflow.MlflowClient()
        run = self._existing(source) or self._created(source)
        self._id = run.info.run_id
        source.store_id(self._id)
        self._client.update_run(self._id, status="RUNNING")
        self._log_settings(source.settings, run.data.params, run.data.tags)
        self.known: set[Identity] = {
            (kind, metric.step, metric.value)
            for kind in ("train", "eval")
            for metric in self._client.get_metric_history(self._id, f"{kind}/loss")
        }
        source.say("entry", f"run {self._id} in {mlflow.get_tracking_uri()}")

    def _existing(self, source: Source) -> Any:
        from mlflow.exceptions import MlflowException

        if named := os.environ.get("MLFLOW_RUN_ID"):
            return self._client.get_run(named)
        if (stored := source.stored_id()) is None:
            return None
        try:
            if (run := self._client.get_run(stored)).info.lifecycle_stage == "active":
                return run
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        source.note_lost(stored)
        return None

    def _created(self, source: Source) -> Any:
        name, experiment_id = os.environ.get("MLFLOW_EXPERIMENT_NAME"), os.environ.get("MLFLOW_EXPERIMENT_ID")
        if name or not experiment_id:
            experiment = self._client.get_experiment_by_name(name := name or "tfmp")
            experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(name)
        return self._client.create_run(experiment_id, run_name=source.folder.name)

    def _log_settings(self, settings: dict[str, Any], params: dict[str, str], tags: dict[str, str]) -> None:
        """MLflow lets no parameter change, so a later value goes into a tag."""
        from mlflow.entities import Param

        texts = {_mlflow_name(key): setting_text(value) for key, value in settings.items()}
        new = [Param(key, text) for key, text in texts.items() if key not in params]
        for at in range(0, len(new), _MLFLOW_PARAMS_A_CALL):
            self._client.log_batch(self._id, params=new[at : at + _MLFLOW_PARAMS_A_CALL], synchronous=True)
        for key, first in params.items():
            is_ours = key in texts or key.startswith(("data.", "model.", "optimizer.", "train.", "decoding."))
            if is_ours and (now := texts.get(key, "null")) != tags.get(f"changed.{key}", first):
                self._client.set_tag(self._id, f"changed.{key}", now, synchronous=True)

    def describe(self, facts: dict[str, Any]) -> None:
        from mlflow.entities import RunTag

        tags = [RunTag(key, setting_text(value)) for key, value in facts.items()]
        self._client.log_batch(self._id, tags=tags, synchronous=True)

    def add(self, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_mlflow_name(name), value, round(point.time * 1000), point.step)
            for point in points
            for name, value in point.scalars.items()
        ]
        metrics.sort(key=lambda metric: metric.key in ("train/loss", "eval/loss"))  # these mark a point as whole
        for at in range(0, len(metrics), _MLFLOW_METRICS_A_CALL):
            self._client.log_batch(self._id, metrics[at : at + _MLFLOW_METRICS_A_CALL], synchronous=True)

    def finish(self, ending: str) -> None:
        self._client.set_terminated(self._id, {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[ending])


def _mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one name with any other character."""
    return re.sub(r"[^/\w.\- ]", "_", name)


class WandbEntry:
    """W&B cannot be asked offline what it has, so a file lists each point with the row that it was given."""

    def __init__(self, source: Source) -> None:
        defaults = {"WANDB_ERROR_REPORTING": "false", "WANDB_SAVE_CODE": "false", "WANDB_DISABLE_GIT": "true"}
        for name, value in defaults.items():
            os.environ.setdefault(name, value)
        os.environ.pop("WANDB_SERVICE", None)  # that of a program which called tfmp, and is not ours to end
        import wandb

        wandb.teardown(1)  # what an earlier try has left
        self._file, stored = source.file(".jsonl"), source.stored_id()
        named = os.environ.get("WANDB_RUN_ID")
        try:
            self._run = self._opened(source, named or stored, stored)
        except wandb.Error as error:
            if named or not stored or "deleted" not in str(error):
                raise
            source.note_lost(stored)
            self._run = self._opened(source, None, stored)
        self._run.config.update(source.settings, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # a row's own number can never repeat or go back
        is_online = not (self._run.offline or self._run.disabled)
        on_server = self._run.step if is_online else 0
        rows = [row for row in self._listed_rows() if not is_online or row[0] < on_server]
        write_atomically(self._file, "".join(json.dumps(row) + "\n" for row in rows))
        self.known: set[Identity] = {(kind, step, loss) for _, kind, step, loss in rows}
        self._next_row = max(on_server, rows[-1][0] + 1 if rows else 0)
        self._unlisted: list[str] = []
        place = f"offline in {Path(self._run.dir).parent}" if self._run.offline else f"at {self._run.url}"
        source.say("entry", "disabled by its own settings" if self._run.disabled else f"run {self._run.id} {place}")

    def _opened(self, source: Source, entry_id: str | None, stored: str | None) -> Any:
        import wandb

        entry_id = entry_id or secrets.token_hex(6)
        if entry_id != stored:
            self._file.unlink(missing_ok=True)
        source.store_id(entry_id)
        # The client would describe and measure this process, which is not the one that trains.
        settings = wandb.Settings(
            console="off",
            disable_job_creation=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        usual = wandb.setup().settings
        name = usual.run_name or (None if entry_id == stored and self._file.exists() else source.folder.name)
        project = usual.project or "tfmp"
        return wandb.init(id=entry_id, resume="allow", project=project, name=name, settings=settings)

    def _listed_rows(self) -> list[list[Any]]:
        lines = self._file.read_text("utf-8").split("\n")[:-1] if self._file.exists() else []
        return [json.loads(line) for line in lines if re.fullmatch(r"\[[^][]*]", line)]

    def describe(self, facts: dict[str, Any]) -> None:
        self._run.config.update(facts, allow_val_change=True)

    def add(self, points: Sequence[Point]) -> None:
        for point in () if self._run.disabled else points:
            row = max(point.step, self._next_row)
            self._run.log(point.scalars | {"step": point.step}, step=row, commit=True)
            self._next_row = row + 1
            self._unlisted.append(json.dumps([row, *point.identity]) + "\n")
        if not self._run.offline:  # where the next start learns from the server which of them arrived
            self._list_rows()

    def finish(self, ending: str) -> None:
        import wandb

        self._run.finish(exit_code=int(ending == "failed"))
        self._list_rows()
        wandb.teardown()

    def _list_rows(self) -> None:
        with self._file.open("a", encoding="utf-8") as stream:
            stream.writelines(self._unlisted)
        self._unlisted = []


ENTRIES: dict[str, Callable[[Source], Entry]] = {"mlflow": MlflowEntry, "wandb": WandbEntry}
