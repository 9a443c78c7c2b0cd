"""MLflow runs: one for each artifact, with its settings, lineage, curves and figures."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from filelock import FileLock

from memeray import __version__
from memeray.config.settings import flatten
from memeray.errors import UserError
from memeray.store.artifacts import Spec, Store
from memeray.store.location import Location

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SECONDS_BETWEEN_WRITES = 5


class Run:
    def __init__(self, client: "MlflowClient", run_id: str) -> None:
        self.client, self.id = client, run_id
        self._waiting: list[Any] = []
        self._written = time.monotonic()

    def log(self, figures: Mapping[str, Any], step: int = 0) -> None:
        """Every number among `figures`, under its dotted name."""
        from mlflow import MlflowException
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        numbers = ((name, value) for name, value in flatten(figures).items() if isinstance(value, int | float))
        self._waiting += [Metric(name, value, now, step) for name, value in numbers]
        if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            # Points that the server does not take now stay waiting for the next write.
            with suppress(MlflowException):
                self.flush()

    def attach(self, folder: Location) -> None:
        self.client.log_artifacts(self.id, str(folder.local()))

    def flush(self) -> None:
        self._written = time.monotonic()
        self.client.log_batch(self.id, metrics=self._waiting)
        self._waiting = []


@dataclass(frozen=True)
class Tracker:
    store: Location
    experiment: str

    @cached_property
    def uri(self) -> str:
        return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{self.store}/mlflow.db"

    @property
    def shown_uri(self) -> str:
        """Without the password that a URI may hold."""
        return self.uri.replace(f":{urlsplit(self.uri).password}@", ":***@")

    @property
    def ui(self) -> str:
        """Its address, or the command that starts it."""
        return self.shown_uri if self.uri.startswith("http") else f"mlflow ui --backend-store-uri '{self.shown_uri}'"

    @cached_property
    def client(self) -> "MlflowClient":
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        # MLflow's own seven retries make a mistyped address take four minutes to fail.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
        import mlflow

        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        mlflow.set_tracking_uri(self.uri)
        Store(self.store).create()
        try:
            with self.lock():
                client = mlflow.MlflowClient()
                client.search_experiments(max_results=1)
        except mlflow.MlflowException as error:
            cause = f"{error.error_code}: {type(error.__context__ or error).__name__}"
            raise UserError(f"Cannot use MLflow at {self.shown_uri} ({cause}). Check MLFLOW_TRACKING_URI.") from None
        return client

    def lock(self) -> FileLock:
        """Two processes that open a new SQLite file crash in its migration, and would both create an experiment."""
        return FileLock((self.store / "mlflow.lock").local())

    @cached_property
    def experiment_id(self) -> str:
        client = self.client
        with self.lock():
            found = client.get_experiment_by_name(self.experiment)
            if found is None:
                files = (self.store / "mlflow").local().as_uri() if self.uri.startswith("sqlite:") else None
                return client.create_experiment(self.experiment, artifact_location=files)
        if found.lifecycle_stage == "deleted":
            raise UserError(f"The MLflow experiment {self.experiment} was deleted. Restore it, or pass name=ANOTHER.")
        return found.experiment_id

    def start(self, name: str, tags: dict[str, str], settings: Mapping[str, Any]) -> Run:
        from mlflow.entities import Param

        run = Run(self.client, self.client.create_run(self.experiment_id, tags=tags, run_name=name).info.run_id)
        self.client.log_batch(run.id, params=[Param(key, str(value)) for key, value in settings.items()])
        return run

    @contextmanager
    def run(self, spec: Spec, upstream_runs: Mapping[str, str]) -> Iterator[Run]:
        """An interrupted attempt's run is carried on, so that none stays RUNNING and its curves stay whole."""
        client = self.client
        unfinished = f"tags.`memeray.key` = '{spec.key}' and attributes.status != 'FINISHED'"
        if earlier := client.search_runs([self.experiment_id], unfinished, max_results=1):
            run = Run(client, earlier[0].info.run_id)
            client.update_run(run.id, status="RUNNING")
        else:
            tags = {"stage": spec.stage, "key": spec.key, "version": __version__}
            lineage = flatten({"memeray": tags | {"input": spec.inputs, "upstream_run": upstream_runs}})
            run = self.start(spec.stage, lineage, spec.settings | spec.names)
        status = "FAILED"
        try:
            yield run
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            run.flush()
            client.set_terminated(run.id, status)
