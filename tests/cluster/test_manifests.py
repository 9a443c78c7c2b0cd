"""The files in cluster/, checked without a cluster, a Docker engine or a network."""

import posixpath
import re
import shlex
from importlib.metadata import version
from pathlib import Path

import botocore.session
import botocore.validate
import kubernetes_validate
import pytest
import yaml
from docker.utils.build import exclude_paths
from kubernetes_validate.utils import latest_version
from ray.autoscaler._private.aws.config import _configure_from_network_interfaces
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start as ray_start

from memeray.config.loading import load_settings

CHECKOUT = Path(__file__).parents[2]
CLUSTER = CHECKOUT / "cluster"
RECIPE = CLUSTER / "recipe.yaml"


@pytest.fixture(scope="module")
def objects():
    files = sorted((CLUSTER / "kuberay").glob("*.yaml"))
    return [each for file in files for each in yaml.safe_load_all(file.read_text())]


def the(kind, objects):
    (found,) = (each for each in objects if each["kind"] == kind)
    return found


@pytest.fixture(scope="module")
def ray_cluster(objects):
    return the("RayCluster", objects)


@pytest.fixture(scope="module")
def groups(ray_cluster):
    return [ray_cluster["spec"]["headGroupSpec"], *ray_cluster["spec"]["workerGroupSpecs"]]


@pytest.fixture(scope="module")
def pods(groups):
    return [group["template"]["spec"] for group in groups]


@pytest.fixture(scope="module")
def aws():
    """With Ray's defaults filled in, since those install packages and open the dashboard."""
    return prepare_config(yaml.safe_load((CLUSTER / "aws.yaml").read_text()))


@pytest.fixture(scope="module")
def dockerfile():
    lines = [line for line in (CLUSTER / "Dockerfile").read_text().splitlines() if not line.startswith("#")]
    return [line.split(maxsplit=1) for line in "\n".join(lines).replace("\\\n", " ").splitlines() if line]


def instructions(dockerfile, name):
    return [shlex.split(arguments) for instruction, arguments in dockerfile if instruction == name]


def start_options(arguments):
    """Ray's own parser, which refuses an unknown option and starts nothing."""
    return ray_start.make_context("start", arguments).params


def assert_environment_is_complete(environment):
    assert environment["MEMERAY_STORE"].startswith("s3://")
    assert re.match("https?://", environment["MLFLOW_TRACKING_URI"])
    assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert not [name for name in environment if re.search("AUTH|TOKEN|SECRET|PASSWORD|ACCESS_KEY", name)]


def assert_two_stages_fit(autoscaling):
    """From no GPU at all, and with CPUs left for decoding."""
    wanted = load_settings(str(RECIPE)).cluster
    (group,) = (each for each in autoscaling["available_node_types"].values() if each["resources"].get("GPU"))
    nodes = min(group["max_workers"], autoscaling["max_workers"])
    assert group["min_workers"] == 0
    assert nodes * group["resources"]["GPU"] >= 2 * wanted.workers * wanted.gpus_per_worker
    assert nodes * group["resources"]["CPU"] > 2 * wanted.workers * 2


def test_the_recipe_is_the_papers_with_data_in_a_bucket_and_gpus_asked_for():
    settings = load_settings(str(RECIPE))
    paper = load_settings("paper")
    assert (settings.student, settings.teacher, settings.distill) == (paper.student, paper.teacher, paper.distill)
    assert settings.data.source.startswith("s3://") and settings.dapt.data.startswith("s3://")
    assert settings.cluster.workers and settings.cluster.gpus_per_worker


def test_kubernetes_own_objects_and_the_pods_match_its_schema(objects, groups):
    built_in = [each for each in objects if not each["apiVersion"].startswith("ray.io/")]
    templates = [{"apiVersion": "v1", "kind": "PodTemplate", "template": group["template"]} for group in groups]
    for each in built_in + templates:
        kubernetes_validate.validate(each, latest_version(), strict=True)


def test_the_schema_refuses_a_misspelt_field(pods):
    template = {"apiVersion": "v1", "kind": "PodTemplate", "template": {"spec": pods[0] | {"volumnes": []}}}
    with pytest.raises(kubernetes_validate.ValidationError, match="volumnes"):
        kubernetes_validate.validate(template, latest_version(), strict=True)


def test_rays_autoscaler_reads_the_raycluster_and_finds_room_for_two_stages(ray_cluster):
    spec = ray_cluster["spec"]
    assert spec["enableInTreeAutoscaling"] and spec["autoscalerOptions"]["version"] == "v2"
    assert spec["rayVersion"] == version("ray")
    applied = ray_cluster | {"metadata": ray_cluster["metadata"] | {"namespace": "default"}}
    assert_two_stages_fit(_derive_autoscaling_config_from_ray_cr(applied))


def test_ray_start_takes_the_rayclusters_options(groups):
    for group in groups:
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())
        start_options([f"--{name}={value}" for name, value in group["rayStartParams"].items()])


def test_the_raycluster_needs_a_token_and_exposes_nothing(objects, ray_cluster, pods):
    head = ray_cluster["spec"]["headGroupSpec"]
    assert ray_cluster["spec"]["authOptions"]["mode"] == "token"
    assert head["serviceType"] == "ClusterIP" and not head.get("enableIngress") and "headService" not in head
    assert not {each["kind"] for each in objects} & {"Service", "Ingress", "Gateway", "Secret"}
    for pod in pods:
        assert not pod.get("hostNetwork") and pod["securityContext"]["runAsNonRoot"]
        for container in pod["containers"]:
            assert not any("hostPort" in port for port in container.get("ports", []))


def test_every_pod_has_the_environment_the_recipe_and_a_cache(objects, pods, dockerfile):
    config_map = the("ConfigMap", objects)
    home = dict(pair.split("=") for pairs in instructions(dockerfile, "ENV") for pair in pairs)["HOME"]
    for pod in pods:
        container = pod["containers"][0]
        assert pod["serviceAccountName"] == the("ServiceAccount", objects)["metadata"]["name"]
        assert {"configMapRef": {"name": config_map["metadata"]["name"]}} in container["envFrom"]
        environment = config_map["data"] | {each["name"]: each.get("value") for each in container.get("env", [])}
        assert_environment_is_complete(environment)

        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        folder, name = posixpath.split(environment["MEMERAY_RECIPE"])
        assert name == RECIPE.name
        created_by = f"kubectl create configmap {mounted[folder]['configMap']['name']} --from-file cluster/{name}"
        assert created_by in (CHECKOUT / "docs/deploying.md").read_text()
        assert f"{home}/.cache" in mounted and "ephemeral-storage" in container["resources"]["requests"]


def test_the_rayjob_runs_an_existing_script_on_the_raycluster(objects, ray_cluster):
    spec = the("RayJob", objects)["spec"]
    assert spec["clusterSelector"] == {"ray.io/cluster": ray_cluster["metadata"]["name"]}
    assert (CHECKOUT / shlex.split(spec["entrypoint"])[1]).is_file()


def test_the_launcher_file_matches_rays_schema_and_has_room_for_two_stages(aws):
    validate_config(aws)
    assert_two_stages_fit(aws)


def test_the_machines_match_ec2s_schema(aws):
    request = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node_type in aws["available_node_types"].values():
        botocore.validate.validate_parameters(node_type["node_config"] | {"MinCount": 1, "MaxCount": 1}, request)


def test_every_machine_is_private_and_has_a_role(aws):
    assert aws["provider"]["use_internal_ips"] and "security_group" not in aws["provider"]
    for node_type in _configure_from_network_interfaces(aws)["available_node_types"].values():
        machine = node_type["node_config"]
        # For a node type without these, the launcher makes a group that opens SSH to the world.
        assert machine["SecurityGroupIds"]
        assert all(each["AssociatePublicIpAddress"] is False for each in machine["NetworkInterfaces"])
        assert machine["IamInstanceProfile"]


def test_the_launcher_only_starts_ray_with_a_token_and_the_dashboard_on_loopback(aws):
    assert aws["auth_mode"] == "token"
    assert not aws["head_setup_commands"] and not aws["worker_setup_commands"]
    commands = [shlex.split(each) for each in aws["head_start_ray_commands"] + aws["worker_start_ray_commands"]]
    assert all(command[:2] == ["ray", "start"] for command in commands)
    head, worker = (start_options(command[2:]) for command in commands)
    assert head["head"] and head["autoscaling_config"] and head["disable_usage_stats"]
    assert head["dashboard_host"] == "127.0.0.1"
    assert worker["address"].endswith(f":{head['port']}")


def test_every_machine_has_the_environment_and_the_recipe(aws):
    options = map(shlex.split, aws["docker"]["run_options"])
    environment = dict(option[1].split("=", 1) for option in options if option[0] == "--env")
    assert_environment_is_complete(environment)
    assert CHECKOUT / aws["file_mounts"][environment["MEMERAY_RECIPE"]] == RECIPE


def build_context(folder):
    lines = (CHECKOUT / ".dockerignore").read_text().splitlines()
    return exclude_paths(str(folder), [line for line in lines if line and not line.startswith("#")])


def test_secrets_and_history_stay_out_of_the_image(tmp_path):
    private = [".env", "memeray/.env", "jobs/.env", ".git/config", ".venv/pyvenv.cfg", "cluster/key.pem"]
    for name in [*private, "memeray/__init__.py"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert {name for name in build_context(tmp_path) if (tmp_path / name).is_file()} == {"memeray/__init__.py"}


def test_the_image_gets_the_package_the_jobs_and_what_their_links_point_to(dockerfile):
    copied = {source for *sources, _ in instructions(dockerfile, "COPY") for source in sources}
    links = [path for path in (CHECKOUT / "memeray").rglob("*") if path.is_symlink()]
    targets = {link.resolve().relative_to(CHECKOUT.resolve()).parts[0] for link in links}
    assert {"memeray", "jobs", "pyproject.toml", "constraints.txt", *targets} <= copied <= build_context(CHECKOUT)


def test_the_image_runs_as_a_user_that_kubernetes_can_tell_from_root(dockerfile):
    (user,) = instructions(dockerfile, "USER")[-1]
    assert int(user.split(":")[0]) > 0
