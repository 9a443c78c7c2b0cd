"""The page in a real browser, with no network."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

from memeray.data.rows import Meme
from memeray.evaluation.metrics import describe, score_table
from memeray.inference.calibration import Calibration
from memeray.inference.saved import Description
from memeray.models.encoders import Encoder
from memeray.reports.evaluation import Subject, evaluation_files, worst_mistakes
from tests.helpers import encoded, noise

MARKUP = '<i id="injected">it\'s "only" text</i>'


def scored(labels):
    margins = np.random.default_rng(0).normal(labels - 0.5)
    table = score_table(labels, np.column_stack([0 * margins, margins]), Calibration())
    return table.assign(split="test", role="held_out", id=[f"{number} {MARKUP}" for number in range(len(labels))])


SCORES = scored(np.arange(200) % 2)


def files_for(scores, show_memes=False):
    description = Description(Encoder("vilt"), {}, ("fine", "wrong"), Calibration())
    metrics = {"held_out": describe(scores) | {"copies_of_seen_rows": 0}}
    subject = Subject("shapes", "0123abcd", description, MARKUP, metrics)
    columns = pd.DataFrame({MARKUP: np.where(scores.index < 50, MARKUP, "other")})
    memes = [Meme(encoded(noise(40, 30)), f"caption {MARKUP}")] * len(worst_mistakes(scores)) if show_memes else None
    return evaluation_files(subject, scores, columns, 0.05, memes)


def test_the_page_opens_with_its_answer_and_shows_ids_but_no_memes(open_page):
    page = open_page(files_for(SCORES))
    assert f"200 held-out memes, AUROC is {describe(SCORES)['auroc']:.3f}" in page.inner_text(".answer")
    plots = [picture.get_attribute("alt") for picture in page.locator("img").all()]
    assert plots == ["ROC", "Precision and recall", "Reliability", "Threshold trade-off"]
    assert page.locator("#slices tr").nth(1).inner_text().split("\t")[:3] == [MARKUP, MARKUP, "50"]
    surest = SCORES[SCORES["label"] == 0].nlargest(1, "probability")["id"].item()
    assert page.locator("#mistakes td").first.inner_text() == surest


def test_memes_are_blurred_until_clicked(open_page):
    first, second, *_ = open_page(files_for(SCORES, show_memes=True)).locator(".meme span").all()

    def blurred():
        return ["blur" in meme.evaluate("element => getComputedStyle(element).filter") for meme in (first, second)]

    assert blurred() == [True, True]
    first.click()
    assert blurred() == [False, True]
    assert first.inner_text() == f"caption {MARKUP}"


def test_rows_of_one_class_still_make_a_page(open_page):
    assert "all of one class" in open_page(files_for(scored(np.ones(60, dtype=int)))).inner_text(".answer")


def test_the_files_beside_the_page_hold_its_figures():
    files = files_for(SCORES)
    thresholds, roc = (pd.read_csv(io.StringIO(files[f"{name}.csv"])) for name in ("thresholds", "roc"))
    assert thresholds.at[30, "f1"] == pytest.approx(f1_score(SCORES["label"], SCORES["probability"] >= 0.3))
    area = np.trapezoid(roc["recall"], roc["false_positive_rate"])
    assert json.loads(files["report.json"])["metrics"]["held_out"]["auroc"] == pytest.approx(area)
    assert not [name for name, content in files.items() if name.endswith(".csv") and "injected" in content]
