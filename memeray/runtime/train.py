"""Running a training function on Ray, with its progress relayed to the driver."""

import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from memeray.errors import UserError
from memeray.progress import Report, Update, ignore
from memeray.runtime.cluster import Resources, configure_ray_data
from memeray.runtime.process import peak_memory, start_torch
from memeray.store.location import Location

Training = Callable[[Report], dict[str, Any]]
"""Runs on every worker, with the worker's GPU as the current device. The first worker's result is kept."""

_WORKER_FAILURES = 3
_POLL_SECONDS = 0.5


class _Mailbox:
    def __init__(self) -> None:
        self.updates: list[Update] = []

    def put(self, update: Update) -> None:
        self.updates.append(update)

    def take(self) -> list[Update]:
        taken, self.updates = self.updates, []
        return taken


@contextmanager
def _relay(report: Report) -> Iterator[Report]:
    """A `Report` for workers. Only the driver then writes to the terminal and to MLflow."""
    import ray

    mailbox: Any = ray.remote(num_cpus=0)(_Mailbox).remote()
    finished = threading.Event()

    def deliver() -> None:
        is_last = False
        while not is_last:
            is_last = finished.wait(_POLL_SECONDS)
            for update in ray.get(mailbox.take.remote()):
                report(update)

    courier = threading.Thread(target=deliver, daemon=True)
    courier.start()
    try:
        yield lambda update: ray.get(mailbox.put.remote(update))
    finally:
        finished.set()
        courier.join()
        ray.kill(mailbox)


def _attempt(training: Training, resources: Resources, report: Report) -> dict[str, Any] | UserError:
    """A user's mistake is returned and not raised, since Ray would retry it and bury it in a traceback."""
    start_torch(resources)
    try:
        return training(report) | peak_memory()
    except UserError as error:
        return error


def _result(outcome: Any) -> dict[str, Any]:
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def train_in_one_process(training: Training, resources: Resources, report: Report) -> dict[str, Any]:
    """For models so small that starting Ray Train would take longer than fitting them."""
    import ray

    task = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus, max_calls=1)(_attempt)
    with _relay(report) as remote_report:
        return _result(ray.get(task.remote(training, resources, remote_report)))


def train_on_workers(training: Training, resources: Resources, scratch: Location, report: Report) -> dict[str, Any]:
    """With DDP. After a failure Ray starts the workers again, and `training` finds its own checkpoint."""
    from ray import train
    from ray.train.torch import TorchConfig, TorchTrainer

    configure_ray_data()
    # A run under a finished run's name would return that run's result.
    name = f"ray-{uuid.uuid4().hex[:8]}"
    with _relay(report) as remote_report:

        def on_worker() -> dict[str, Any] | UserError:
            configure_ray_data()
            is_first = train.get_context().get_world_rank() == 0
            return _attempt(training, resources, remote_report if is_first else ignore)

        trainer: Any = TorchTrainer(
            on_worker,  # type: ignore[arg-type]
            torch_config=TorchConfig(backend=resources.backend),
            scaling_config=train.ScalingConfig(
                num_workers=resources.workers,
                use_gpu=resources.gpus > 0,
                resources_per_worker={"CPU": resources.cpus} | ({"GPU": resources.gpus} if resources.gpus else {}),
            ),
            run_config=train.RunConfig(
                name=name, storage_path=scratch.path, failure_config=train.FailureConfig(max_failures=_WORKER_FAILURES)
            ),
        )
        try:
            with _interruptible():
                return _result(trainer.fit().return_value)
        finally:
            (scratch / name).delete()


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ray Train answers Ctrl-C by stopping its workers and exiting, even with status 0, and keeps that handler."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGINT, handler)
