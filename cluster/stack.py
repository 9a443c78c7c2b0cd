#!/usr/bin/env python
"""A whole cluster on this machine: a Ray head and workers, MinIO and an MLflow server.

    cluster/stack.py start
    cluster/stack.py run ray job submit -- python jobs/student.py
    cluster/stack.py stop

`run` gives a command the stack's addresses and secrets. Jobs inherit the environment that `start` had.
"""

import argparse
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).resolve().parent.parent
BUCKET = "memeray"
SCRATCH = "/var/tmp"
"""With `--isolated`, each node has a folder of its own there."""

_SUBNET = "10.77.0"
_START_SECONDS = 180
# Ray keeps to loopback only with clusters switched off, and `ray start` then refuses to add a worker node.
_RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
main()
"""
_MAKE_BUCKET = f"""
import boto3
client = boto3.client("s3")
if not client.list_buckets()["Buckets"]:
    client.create_bucket(Bucket="{BUCKET}")
"""


class Stack:
    def __init__(self, folder: Path) -> None:
        self.folder, self.file = folder, folder / "stack.json"
        self.state = json.loads(self.file.read_text()) if self.file.exists() else {"processes": {}}

    @property
    def nodes(self) -> list[str]:
        return ["head", *(f"worker-{number}" for number in range(1, self.state["workers"] + 1))]

    def host(self, node: str = "head") -> str:
        return f"{_SUBNET}.{self.nodes.index(node) + 1}" if self.state["isolated"] else "127.0.0.1"

    def environment(self) -> dict[str, str]:
        ports, isolated = self.state["ports"], self.state["isolated"]
        own = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "MEMERAY_STORE": f"s3://{BUCKET}/store",
            "MLFLOW_TRACKING_URI": f"http://{self.host()}:{ports['mlflow']}",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "AWS_ENDPOINT_URL": f"http://{self.host()}:{ports['minio']}",
            "AWS_ACCESS_KEY_ID": self.state["access_key"],
            "AWS_SECRET_ACCESS_KEY": self.state["secret_key"],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.state["token"],
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{ports['dashboard']}",
            "RAY_ADDRESS": f"{self.host()}:{ports['ray']}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(isolated)),
            "RAY_idle_worker_killing_time_threshold_ms": "120000",
            "GLOO_SOCKET_IFNAME": "eth0" if isolated else socket.if_indextoname(1),
        }
        scratch = dict.fromkeys(("TMPDIR", "RAY_TMPDIR", "XDG_CACHE_HOME"), SCRATCH) if isolated else {}
        # Whatever would send the stack's requests to a real account.
        return {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | own | scratch

    def on(self, node: str, *command: object) -> list[str]:
        if not self.state["isolated"]:
            return list(map(str, command))
        holder = self.state["processes"][f"{node}-namespace"][0]
        return ["nsenter", f"--target={holder}", "--net", "--mount", f"--wdns={CHECKOUT}", *map(str, command)]

    def process(self, part: str) -> psutil.Process | None:
        """Its start time is checked too, since a process id may have passed to another program."""
        with suppress(KeyError, psutil.NoSuchProcess):
            pid, created = self.state["processes"][part]
            process = psutil.Process(pid)
            if abs(process.create_time() - created) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def start(self, workers: int, cpus: int, isolated: bool) -> None:
        if any(map(self.process, self.state["processes"])):
            sys.exit(f"The stack in {self.folder} is running. Stop it first.")
        for program in ("minio", *(("ip", "unshare", "nsenter") if isolated else ())):
            if not shutil.which(program):
                sys.exit(f"{program} is not on the PATH. docs/cluster.md says what the stack needs.")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.state |= {"workers": workers, "cpus": cpus, "isolated": isolated, "ports": _free_ports()}
        for name in ("access_key", "secret_key", "token"):
            self.state.setdefault(name, secrets.token_hex(10 if name == "access_key" else 20))
        try:
            if isolated:
                self._isolate()
            self.start_parts("minio", "mlflow", "head")
            self._call("head", sys.executable, "-c", _MAKE_BUCKET)
            # Nodes that share a folder and start together choose the same names for their sockets.
            for node in self.nodes[1:]:
                self.start_parts(node)
        except BaseException:
            self.stop()
            raise

    def start_parts(self, *parts: str) -> None:
        signs = {}
        for part in parts:
            command, settings, signs[part] = self._recipe(part)
            self._launch(part, self.on(part if part in self.nodes else "head", *command), settings)
        for part, sign in signs.items():
            self._await(part, sign)

    def stop(self, *parts: str, abruptly: bool = False) -> None:
        """Only this stack's processes are ended."""
        for part in parts or reversed(list(self.state["processes"])):
            if process := self.process(part):
                family = [process, *process.children(recursive=True)]
                if not abruptly:
                    process.terminate()
                    _await_end([process], 10)
                for member in family:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                _await_end(family, 10)

    def _recipe(self, part: str) -> tuple[list[object], dict[str, str], str]:
        """The part's command, its own environment, and what its log says once it is ready."""
        ports, host = self.state["ports"], self.host()
        if part == "minio":
            settings = {"MINIO_ROOT_USER": self.state["access_key"], "MINIO_ROOT_PASSWORD": self.state["secret_key"]}
            command = ["minio", "server", self.folder / "minio", "--address", f"{host}:{ports['minio']}", "--anonymous"]
            return command, settings | {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}, "API:"
        if part == "mlflow":
            command = ["mlflow", "server", "--host", host, "--port", ports["mlflow"], "--workers", 1]
            command += ["--backend-store-uri", f"sqlite:///{self.folder}/mlflow.db"]
            command += ["--artifacts-destination", f"s3://{BUCKET}/mlflow"]
            return command, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, "Uvicorn running on"
        ray = ["ray"] if self.state["isolated"] or part == "head" else [sys.executable, "-c", _RAY_ON_LOOPBACK]
        command = [*ray, "start", "--block", "--disable-usage-stats", "--node-ip-address", self.host(part)]
        command += ["--dashboard-agent-listen-port", 0, "--min-worker-port", 0, "--max-worker-port", 0]
        command += ["--object-store-memory", 2 * 2**30]
        if part == "head":
            command += ["--head", "--num-cpus", 0, "--num-gpus", 0, "--port", ports["ray"]]
            command += ["--dashboard-host", "127.0.0.1", "--dashboard-port", ports["dashboard"]]
        else:
            command += ["--address", f"{host}:{ports['ray']}", "--num-cpus", self.state["cpus"]]
            # Each node would otherwise offer the same GPUs.
            command += [] if part == "worker-1" else ["--num-gpus", 0]
        return command, {"RAY_ADDRESS": ""} if part == "head" else {}, "Ray runtime started"

    def _isolate(self) -> None:
        """Gives each node a network and a scratch folder of its own. They vanish with the process that holds them."""
        for node in self.nodes:
            (scratch := self.folder / "scratch" / node).mkdir(parents=True, exist_ok=True)
            hold = f'mount --bind "$0" {SCRATCH} && ip link set lo up && echo held && exec sleep infinity'
            self._launch(f"{node}-namespace", ["unshare", "--net", "--mount", "sh", "-c", hold, str(scratch)], {})
            self._await(f"{node}-namespace", "held")
            if node == "head":
                self._call(node, "ip", "link", "add", "eth0", "type", "bridge")
            else:
                holder = self.state["processes"][f"{node}-namespace"][0]
                self._call("head", "ip", "link", "add", node, "type", "veth", "peer", "name", "eth0", "netns", holder)
                self._call("head", "ip", "link", "set", node, "master", "eth0", "up")
            self._call(node, "ip", "address", "add", f"{self.host(node)}/24", "dev", "eth0")
            self._call(node, "ip", "link", "set", "eth0", "up")
            # Ray finds its own address by the default route.
            self._call(node, "ip", "route", "add", "default", "dev", "eth0")

    def _call(self, node: str, *command: object) -> None:
        subprocess.run(self.on(node, *command), env=self.environment(), check=True)

    def _launch(self, part: str, command: list[str], settings: dict[str, str]) -> None:
        environment = {name: value for name, value in (self.environment() | settings).items() if value}
        with (self.folder / f"{part}.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            # Without --working-dir, a job's script is looked for where the head was started.
            process = psutil.Popen(command, cwd=CHECKOUT, env=environment, start_new_session=True, **streams)
        self.state["processes"][part] = [process.pid, process.create_time()]
        self.file.touch(mode=0o600)
        self.file.write_text(json.dumps(self.state))

    def _await(self, part: str, sign: str) -> None:
        log, deadline = self.folder / f"{part}.log", time.monotonic() + _START_SECONDS
        while sign not in log.read_text():
            if not self.process(part) or time.monotonic() > deadline:
                sys.exit(f"{log.read_text()[-2000:]}\n{part} did not start. Its log is {log}.")
            time.sleep(0.2)


def _free_ports() -> dict[str, int]:
    servers = {name: socket.create_server(("127.0.0.1", 0)) for name in ("ray", "dashboard", "minio", "mlflow")}
    ports = {name: server.getsockname()[1] for name, server in servers.items()}
    for server in servers.values():
        server.close()
    return ports


def _await_end(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path.home() / ".memeray-stack", help="for its data and logs")
    actions = parser.add_subparsers(dest="action", required=True)
    start = actions.add_parser("start")
    start.add_argument("--workers", type=int, default=2, help="worker nodes (default: 2)")
    start.add_argument("--cpus", type=int, help="of each (default: an equal share)")
    start.add_argument("--isolated", action="store_true", help="a network namespace for each node; needs root")
    actions.add_parser("stop")
    actions.add_parser("run").add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    stack = Stack(options.folder.resolve())
    if options.action == "start":
        stack.start(options.workers, options.cpus or max(1, os.cpu_count() // options.workers), options.isolated)
        environment = stack.environment()
        for title, name in (
            ("Ray", "RAY_API_SERVER_ADDRESS"),
            ("MLflow", "MLFLOW_TRACKING_URI"),
            ("S3", "AWS_ENDPOINT_URL"),
        ):
            print(f"{title:<7}{environment[name]}")
        print("Next:  cluster/stack.py run ray job submit -- python jobs/student.py")
    elif options.action == "stop":
        stack.stop()
    elif not stack.process("head") or not options.command:
        sys.exit("Start the stack, then give `run` a command.")
    else:
        command = stack.on("head", *options.command)
        os.execvpe(command[0], command, stack.environment())


if __name__ == "__main__":
    main()
