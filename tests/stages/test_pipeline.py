"""The stages together on a real Ray, with small models."""

import json
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from transformers import BertConfig, BertModel

from memeray.config.loading import load_settings
from memeray.config.settings import Data
from memeray.data.demo import WORDS
from memeray.data.roles import assign_folds, assign_roles
from memeray.inference.saved import SavedModel
from memeray.models.demo import write_tokenizer
from memeray.models.teacher import Teacher
from memeray.stages import commands
from memeray.stages.dapt import dapt
from memeray.stages.evaluate import rows_to_score
from memeray.stages.ingest import ingest
from memeray.stages.pipeline import Pipeline
from memeray.stages.rows import corpus_rows, labelled_rows
from memeray.stages.soft_labels import logits_for, soft_labels
from memeray.stages.teacher import teacher, teacher_embeddings
from memeray.store.artifacts import Store
from memeray.store.location import Location
from tests.helpers import ask_children, hateful_memes, mmhs


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two shards, ids that repeat between splits, and no test labels."""
    splits = {"train": range(260), "dev_seen": range(300, 341), "dev_unseen": range(330, 350), "test_seen": [400]}
    return hateful_memes(tmp_path_factory.mktemp("data"), splits, labelled=lambda split: split != "test_seen")


@pytest.fixture(scope="module")
def store(tmp_path_factory, embedded_ray):
    return Store(Location.parse(str(tmp_path_factory.mktemp("store"))))


@pytest.fixture(scope="module")
def siglip(data, store, clip_folder, tmp_path_factory):
    text_encoder = tmp_path_factory.mktemp("bert")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=write_tokenizer(text_encoder, WORDS), **sizes)).save_pretrained(text_encoder)
    small = [
        f"student.backbone={clip_folder}",
        f"teacher.backbone={clip_folder}",
        f"teacher.text_encoder={text_encoder}",
    ]
    small += ["student.top_blocks=1", "student.epochs=2", "teacher.epochs=2", "teacher.folds=2", "precision=float32"]
    # With a ramp the first epoch has no distillation, and if it were the best, every τ would give the same model.
    small += ["distill.ramp_epochs=0", "distill.tau=0.5", "distill.temperature=2"]
    return lambda *overrides: Pipeline(load_settings("siglip", str(data), [*small, *overrides]), store)


@pytest.fixture(scope="module")
def first_run(siglip):
    return commands.run(siglip())


def manifests(store):
    return set(store.root.local().glob("*/*/manifest.json"))


def test_evaluation_scores_each_row_once_and_agrees_with_training(siglip, first_run):
    scores = (Location.parse(first_run["evaluation"]).parent / "scores.parquet").read_table().to_pandas()
    assert scores.groupby(["split", "role"]).size().to_dict() == {("dev_seen", "val"): 41, ("train", "held_out"): 26}
    assert not scores.duplicated(["split", "id"]).any()
    in_training = commands.student(siglip())["metrics"]["val"]
    assert in_training == pytest.approx({name: first_run["metrics"]["val"][name] for name in in_training}, abs=1e-4)


def test_a_larger_holdout_does_not_pass_training_rows_off_as_held_out(siglip, first_run):
    rows = assign_roles(ingest(siglip(), siglip().settings.data.source).index, Data(holdout=0.5))
    assert (rows_to_score(rows, SavedModel.open(Location.parse(first_run["model"])))["role"] == "held_out").sum() == 26


def test_soft_labels_are_the_teachers_joined_by_id_and_exported(siglip, first_run):
    pipeline = siglip()
    embeddings, fitted = teacher_embeddings(pipeline, "train")[1], Teacher.load(teacher(pipeline).folder)
    rows = embeddings.rows
    (examples,) = embeddings([np.arange(len(rows))])
    folds = assign_folds(rows["fingerprint"], (rows["role"] == "train").to_numpy(), 2)
    expected = fitted.combine(fitted.member_logits(examples, folds))
    assert len(rows) == 234 + 41 and len(np.unique(expected[:, 0])) > 200
    np.testing.assert_allclose(logits_for(rows[::-1], soft_labels(pipeline, "train")), expected[::-1], atol=1e-5)

    export = Location.parse(first_run["soft_labels"])
    lines = list(map(json.loads, (export / "dev_seen.jsonl").read_bytes().splitlines()))
    assert [line["id"] for line in lines] == list(map(str, range(300, 341)))
    confidences = torch.softmax(torch.tensor(expected[-41:]) / 2, dim=1).max(dim=1).values
    np.testing.assert_allclose([line["confidence"] for line in lines], confidences, atol=1e-5)
    assert pd.read_csv((export / "coverage.csv").local()).query("tau == 0.5")["coverage"].tolist() == [1, 1]


def test_other_resources_rerun_nothing_and_another_tau_reruns_only_the_student(siglip, store, first_run):
    before = manifests(store)
    assert commands.run(siglip("cluster.workers=2", "cluster.micro_batch=5")) == first_run
    assert manifests(store) == before
    changed = commands.student(siglip("distill.tau=1"))
    assert [manifest.parts[-3] for manifest in manifests(store) - before] == ["student"]
    assert (changed["registered"], first_run["registered"]) == ("models:/memeray-siglip/2", "models:/memeray-siglip/1")


def test_without_distillation_no_teacher_is_needed_and_a_shut_gate_trains_the_same_student(siglip, first_run):
    alone = commands.student(siglip("distill.weight=0", "teacher.backbone=not/there"))
    assert commands.student(siglip("distill.weight=0", "distill.tau=0.9")) == alone
    shut = commands.student(siglip("distill.tau=1"))
    heads = [safetensors.torch.load_file(f"{own['model']}/head.safetensors") for own in (alone, shut)]
    assert alone["model"] != shut["model"]
    torch.testing.assert_close(*heads)


@pytest.mark.parametrize(("workers", "title_part"), [(1, "_Alone"), (2, "RayTrainWorker")])
def test_workers_of_which_one_is_killed_match_a_clean_run(data, store, vilt_folder, tmp_path, workers, title_part):
    def pipeline(store, *resources):
        corpus = [f"dapt.data={tweets}", "dapt.epochs=5", "dapt.batch_size=7", "dapt.learning_rate=1e-3"]
        model = [f"student.backbone={vilt_folder}", "student.short_side=32", "precision=float32"]
        return Pipeline(load_settings("paper", str(data), [*corpus, *model, *resources]), store)

    def kill_a_worker():
        deadline = time.monotonic() + 120
        while not list(faulty.root.local().glob("dapt/*/checkpoint/state.safetensors")) and time.monotonic() < deadline:
            time.sleep(0.01)
        titles = ask_children(lambda process: " ".join(process.cmdline()))
        killed.append(next(process for process, title in titles.items() if title_part in title))
        killed[0].kill()

    tweets = mmhs(tmp_path / "tweets", {"train": range(1000, 1099)})
    faulty, killed = Store(Location.parse(str(tmp_path / "store"))), []
    clean = dapt(pipeline(store))
    killer = threading.Thread(target=kill_a_worker)
    killer.start()
    recovered = dapt(pipeline(faulty, f"cluster.workers={workers}", "cluster.checkpoint_seconds=0"))
    killer.join()

    assert killed and recovered.key == clean.key and recovered.result["rows"] == 99
    weights = [safetensors.torch.load_file(f"{own.folder}/backbone/model.safetensors") for own in (recovered, clean)]
    kept = [{name: weight for name, weight in own.items() if "key.bias" not in name} for own in weights]
    torch.testing.assert_close(*kept, atol=2e-4, rtol=0)
    assert recovered.folder.parent.folders() == [recovered.folder]


def test_pictures_decoded_apart_from_the_model_give_the_same_scores(siglip, first_run, tmp_path):
    apart = Pipeline(siglip("cluster.decoders=1").settings, Store(Location.parse(str(tmp_path))))
    scores = [
        pd.read_parquet(Path(output["evaluation"]).with_name("scores.parquet"))
        for output in (first_run, commands.evaluate(apart, first_run["model"]))
    ]
    pd.testing.assert_frame_equal(*scores, atol=1e-4)


def test_dapt_never_reads_validation_or_held_out_memes(data, store, tmp_path):
    pipeline = Pipeline(load_settings("paper", str(data)), store)
    rows = labelled_rows(pipeline)
    assert corpus_rows(pipeline, str(data))["id"].tolist() == rows.loc[rows["role"] == "train", "id"].tolist()
    # The same number draws the same meme in either layout, so these are copies of each other split's rows.
    tweets = mmhs(tmp_path, {"train": [300, 349, 400, 999], "val": [998]})
    assert corpus_rows(pipeline, str(tweets))["id"].tolist() == ["999"]
