"""MLflow runs: one for each artifact, with its settings, lineage, curves and figures."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from memeray import __version__
from memeray.config.settings import flatten
from memeray.errors import Failure, UserError
from memeray.progress import say
from memeray.store.artifacts import Artifact, Spec, Store, by_stage, digest
from memeray.store.location import Location
from memeray.tracking.courier import Courier
from memeray.tracking.runs import Run

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SECONDS_AT_THE_END = 30


@dataclass(frozen=True)
class Tracker:
    store: Location
    experiment: str

    @property
    def home(self) -> Location:
        """Of the SQLite file and the lock, which S3 cannot hold."""
        if self.store.is_remote:
            return Location(str(Path.home() / ".memeray")) / self.store.path.replace("://", "/")
        return self.store

    @cached_property
    def uri(self) -> str:
        return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{self.home}/mlflow.db"

    @property
    def is_on_this_machine(self) -> bool:
        return self.uri.startswith(("sqlite:", "file:")) or ("://" not in self.uri and self.uri != "databricks")

    @property
    def shown_uri(self) -> str:
        """Without the password or token that a URI may hold."""
        if self.is_on_this_machine:
            return self.uri
        return re.sub(r"//([^/@:]*:)?.*@", r"//\1***@", self.uri).partition("?")[0]

    @property
    def ui(self) -> str:
        """Its address, or the command that starts it."""
        return self.shown_uri if self.uri.startswith("http") else f"mlflow ui --backend-store-uri '{self.shown_uri}'"

    @cached_property
    def client(self) -> "MlflowClient":
        """The first contact must succeed, so that a wrong address is not found out after hours of training."""
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        # MLflow would store the names of any variables that look like keys with each model.
        os.environ.setdefault("MLFLOW_RECORD_ENV_VARS_IN_MODEL_LOGGING", "false")
        # MLflow's own seven retries make a mistyped address take four minutes to fail.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
        import mlflow

        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        Store(self.home).create()
        try:
            with self.lock():
                client = mlflow.MlflowClient(self.uri, self.uri)
                client.search_experiments(max_results=1)
        except mlflow.MlflowException as error:
            raise UserError(f"{self._cannot_use(error)} Check MLFLOW_TRACKING_URI.") from None
        return client

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """For MLflow's functions that take no client. It exports the address, which a second store would then use."""
        import mlflow

        given = os.environ.get("MLFLOW_TRACKING_URI")
        mlflow.set_tracking_uri(self.uri)
        try:
            yield
        finally:
            mlflow.set_tracking_uri(given or None)  # type: ignore[arg-type]

    def _cannot_use(self, error: Any) -> str:
        # Its message would quote the URI, password and all.
        code = getattr(error, "error_code", "HTTP")
        return f"Cannot use MLflow at {self.shown_uri} ({code}: {type(error.__context__ or error).__name__})."

    def lock(self) -> FileLock:
        """Two processes that open a new SQLite file crash in its migration."""
        return FileLock((self.home / "mlflow.lock").local())

    @cached_property
    def experiment_id(self) -> str:
        client = self.client
        from mlflow import MlflowException

        if client.get_experiment_by_name(self.experiment) is None:
            files = self.store / "mlflow"
            uri = (
                (str(files) if files.is_remote else files.local().as_uri()) if self.uri.startswith("sqlite:") else None
            )
            with suppress(MlflowException):  # Another job created it first.
                client.create_experiment(self.experiment, artifact_location=uri)
        found = client.get_experiment_by_name(self.experiment)
        if found is None or found.lifecycle_stage == "deleted":
            raise UserError(
                f"The MLflow experiment {self.experiment} was deleted, or may not be created. "
                "Restore it, or pass name=ANOTHER."
            )
        return found.experiment_id

    @property
    def outbox(self) -> Location:
        return self.store / "mlflow-outbox" / digest(self.shown_uri)[:12]

    @cached_property
    def courier(self) -> Courier:
        return Courier(self.client, self.outbox)

    @contextmanager
    def session(self, sends_outbox: bool = True) -> Iterator[None]:
        """Around a command. It first sends what an outage made earlier commands leave in the store."""
        try:
            if sends_outbox and any(self.outbox.files()):
                self.courier.settle(_SECONDS_AT_THE_END)
            yield
        except Exception as error:
            if mlflow := sys.modules.get("mlflow"):
                # MLflow lets this one through from an upload.
                from requests import RequestException

                if isinstance(error, mlflow.MlflowException | RequestException):
                    raise Failure(f"{self._cannot_use(error)} What was made is in the store.") from None
            raise
        finally:
            if "courier" in vars(self):
                for run in self.courier.runs:
                    run.end("KILLED")
                if not self.courier.settle(_SECONDS_AT_THE_END):
                    say(f"Results that MLflow has not taken wait in {self.outbox}. The next command sends them.")

    def start(self, key: str, name: str, settings: Mapping[str, Any], links: dict[str, tuple[str, str]]) -> Run:
        run = Run(self.experiment_id, key, name, {key: str(value) for key, value in settings.items()}, links=links)
        self.courier.carry(run)
        return run

    @contextmanager
    def run(self, spec: Spec, upstream: Sequence[Artifact] = (), key: str = "") -> Iterator[Run]:
        """It carries on any unfinished run of the same `key`, which is the spec's unless given."""
        links = {f"memeray.upstream_run.{name}": (own.key, own.run_id) for name, own in by_stage(upstream).items()}
        run = self.start(key or spec.key, spec.stage, spec.settings | spec.names, links)
        run.tags.update(flatten({"memeray": {"stage": spec.stage, "version": __version__, "input": spec.inputs}}))
        status = "FAILED"
        try:
            yield run
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            run.end(status)
            self.courier.settle()
