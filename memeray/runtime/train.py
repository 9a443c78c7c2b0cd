"""Running a training function on Ray, with its progress relayed to the driver."""

import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from memeray.config.settings import Cluster
from memeray.errors import Failure, UserError
from memeray.progress import Report, Update, ignore
from memeray.runtime.cluster import configure_ray_data, connect, on_node
from memeray.runtime.planning import Resources
from memeray.runtime.process import peak_memory, start_torch
from memeray.runtime.room import with_recovery

Training = Callable[[Report], dict[str, Any]]
"""Runs on every worker, with the worker's GPU as the current device. The first worker's result is kept."""
Message = Update | UserError | Failure
Post = Callable[[Message], None]

_POLL_SECONDS = 0.5


class _Mailbox:
    def __init__(self) -> None:
        self.messages: list[Message] = []

    def put(self, message: Message) -> None:
        self.messages.append(message)

    def take(self) -> list[Message]:
        taken, self.messages = self.messages, []
        return taken


@contextmanager
def _relay(report: Report) -> Iterator[Post]:
    """Only the driver then writes to the terminal and to MLflow. An error that a worker posts replaces Ray's own."""
    import ray

    mailbox: Any = ray.remote(num_cpus=0, label_selector=on_node())(_Mailbox).remote()
    finished, errors = threading.Event(), []

    def deliver() -> None:
        is_last = False
        while not is_last:
            is_last = finished.wait(_POLL_SECONDS)
            for message in ray.get(mailbox.take.remote()):
                if isinstance(message, Update):
                    report(message)
                else:
                    errors.append(message)

    courier = threading.Thread(target=deliver, daemon=True)
    courier.start()
    try:
        yield lambda message: ray.get(mailbox.put.remote(message))
    finally:
        finished.set()
        courier.join()
        ray.kill(mailbox)
        if errors:
            raise errors[0] from None


def _attempt(training: Training, resources: Resources, post: Post, is_first: bool = True) -> dict[str, Any]:
    start_torch(resources)
    try:
        return training(post if is_first else ignore) | peak_memory()
    except (UserError, Failure) as error:
        post(error)
        # Still raised, or the other workers would wait for this one's gradients.
        raise


class _Alone:
    def attempt(self, training: Training, resources: Resources, post: Post) -> dict[str, Any]:
        return _attempt(training, resources, post)


class TrainingFailed(Exception):
    """A worker raised an error. Ray Train's class for that takes seconds to import."""


def train(training: Training, settings: Cluster, report: Report, most_workers: int | None = None) -> dict[str, Any]:
    """After a failure the workers start again, and `training` finds its own checkpoint."""
    connect()
    from ray.exceptions import OutOfMemoryError, RayActorError

    def run(resources: Resources) -> dict[str, Any]:
        with _relay(report) as post:
            return (_with_ddp if resources.workers > 1 else _alone)(training, resources, post)

    return with_recovery(run, settings, (TrainingFailed, RayActorError, OutOfMemoryError), most_workers)


def _alone(training: Training, resources: Resources, post: Post) -> dict[str, Any]:
    """One worker exchanges no gradients, and is spared the quarter of a minute in which Ray Train starts."""
    import ray

    worker: Any = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus)(_Alone).remote()
    try:
        return ray.get(worker.attempt.remote(training, resources, post))
    except ray.exceptions.RayTaskError as error:
        raise TrainingFailed(str(error)) from error
    finally:
        ray.kill(worker)


def _with_ddp(training: Training, resources: Resources, post: Post) -> dict[str, Any]:
    from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, get_context
    from ray.train.torch import TorchConfig, TorchTrainer

    configure_ray_data()
    no_restarts: dict[str, Any] = {"controller_failure_limit": 0, "max_preemption_failures": 0}
    # Ray's own run state stays out of the store, where a short outage would end the run.
    with tempfile.TemporaryDirectory() as scratch, _interruptible():
        trainer: Any = TorchTrainer(
            lambda: _attempt(training, resources, post, get_context().get_world_rank() == 0),  # type: ignore[arg-type]
            torch_config=TorchConfig(backend=resources.backend),
            scaling_config=ScalingConfig(
                num_workers=resources.workers, use_gpu=resources.gpus > 0, resources_per_worker=resources.bundles[0]
            ),
            run_config=RunConfig(storage_path=scratch, failure_config=FailureConfig(**no_restarts)),
        )
        try:
            return trainer.fit().return_value
        except TrainingFailedError as error:
            raise TrainingFailed(str(error)) from error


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
