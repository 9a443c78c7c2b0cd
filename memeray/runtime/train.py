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


def train_in_one_process(training: Training, settings: Cluster, report: Report) -> dict[str, Any]:
    """For models so small that starting Ray Train would take longer than fitting them."""
    connect()
    import ray
    from ray.exceptions import NodeDiedError, WorkerCrashedError

    def run(resources: Resources) -> dict[str, Any]:
        task = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus, max_calls=1, max_retries=0)(_attempt)
        with _relay(report) as post:
            return ray.get(task.remote(training, resources, post))

    return with_recovery(run, settings, (WorkerCrashedError, NodeDiedError), most_workers=1)


def train_on_workers(training: Training, settings: Cluster, report: Report) -> dict[str, Any]:
    """With DDP. After a failure the workers start again, and `training` finds its own checkpoint."""
    connect()
    from ray import train
    from ray.train.torch import TorchConfig, TorchTrainer

    configure_ray_data()
    no_restarts: dict[str, Any] = {"controller_failure_limit": 0, "max_preemption_failures": 0}

    def run(resources: Resources) -> dict[str, Any]:
        # Ray's own run state stays out of the store, where a short outage would end the run.
        with _relay(report) as post, tempfile.TemporaryDirectory() as scratch, _interruptible():

            def on_worker() -> dict[str, Any]:
                configure_ray_data()
                return _attempt(training, resources, post, train.get_context().get_world_rank() == 0)

            trainer: Any = TorchTrainer(
                on_worker,  # type: ignore[arg-type]
                torch_config=TorchConfig(backend=resources.backend),
                scaling_config=train.ScalingConfig(
                    num_workers=resources.workers, use_gpu=resources.gpus > 0, resources_per_worker=resources.bundles[0]
                ),
                run_config=train.RunConfig(storage_path=scratch, failure_config=train.FailureConfig(**no_restarts)),
            )
            return trainer.fit().return_value

    return with_recovery(run, settings, (train.TrainingFailedError,))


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
