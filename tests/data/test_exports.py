"""Users' own tables and folders."""

import csv
import io
import json
import shutil
import zipfile

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memeray.config.settings import Data
from memeray.data.recognise import open_source
from memeray.data.shards import read_rows
from memeray.errors import UserError
from tests.helpers import encoded, json_lines, noise, write_files

PICTURE = encoded(noise(8, 8))
CLEAN = 'id,text,label,team\n007,NA,1,red\n1114679353714016257,"tea, cake; ""jam""",0,blue\n9,null,,red\n'
POSTS = [("007", "NA", 1), ("1114679353714016257", 'tea, cake; "jam"', 0), ("9", "null", None)]


def read(path, **settings):
    source = open_source(str(path), Data(**settings))
    table, rejects = read_rows(source.files, list(source.records()))
    return table.to_pylist(), rejects


@pytest.fixture
def read_file(tmp_path):
    return lambda content, name="posts.csv", **settings: read(write_files(tmp_path, {name: content}) / name, **settings)


def posts(rows):
    return [(row["id"], row["caption"], row["label"]) for row in rows]


def saved(separator=",", **options):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, **options).writerows(csv.reader(io.StringIO(CLEAN)))
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + saved(";"),
        saved("\t"),
        saved("|", lineterminator="\r"),
        saved(quoting=csv.QUOTE_ALL),
        "sep=;\n" + saved(";"),
        'Text\nExport of "posts, January\n,,,\n' + CLEAN,
        CLEAN.replace("id,text,label", " ID , Text,LABEL ").replace(",1,", ", 1.0 ,").replace(',"tea', ', "tea'),
        CLEAN.replace("\n", ",,\n,,\n\n"),
        CLEAN.replace("\n9", "\n\ufeffid,text,label,team\n9").replace(",,", ",NA,"),
        CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",False,"),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_rows(read_file, content):
    rows, rejects = read_file(content)
    assert (posts(rows), rejects) == (POSTS, [])
    assert [row["columns"] for row in rows] == [[("team", team)] for team in ("red", "blue", "red")]
    assert {(row["split"], row["image"]) for row in rows} == {("train", None)}


def test_a_tsv_without_quoting_keeps_its_captions_quotes(read_file):
    captions = ['"so it begins', '"Hi" he said', 'the end"']
    rows, _ = read_file("text\tlabel\n" + "".join(f"{caption}\t0\n" for caption in captions), "posts.tsv")
    assert [row["caption"] for row in rows] == captions


def test_empty_columns_hide_no_shifted_row_and_labels_can_be_left_out(read_file):
    rows, (reject,) = read_file("text,label,,\ntea, cake,1,\njam,1,,\n", label_column="none")
    assert posts(rows) == [("2", "jam", None)] and "needs quotes" in reject["reason"]


@pytest.mark.parametrize(
    "labels", ["0 1 unsure", "-1 0 1 2", "yes no skip", "hate hateful normal", "rude safe ok", "rude not_rude skip"]
)
def test_untidy_labels_for_two_classes_are_not_taken_for_more(read_file, labels):
    with pytest.raises(UserError, match="Say which"):
        read_file("text,label\n" + "".join(f"hello,{label}\n" for label in labels.split()) * 20)


def test_without_pictures_equal_words_are_copies_and_no_words_are_no_label(read_file):
    table = "text,image,label\ntea,a.png,1\nTea,https://example.org/a.png,1\n,a.png,0\n"
    (one, other, wordless), rejects = read_file(table, pictures=False)
    assert one["fingerprint"] == other["fingerprint"] and wordless["label"] is None and not rejects


def test_a_json_array_is_named_as_one(read_file):
    with pytest.raises(UserError, match="one JSON array"):
        read_file('[\n{"text": "a"},\n{"text": "b"}\n]', "posts.jsonl")


def test_json_lines_and_parquet_give_the_same_rows(read_file, tmp_path):
    table = pd.DataFrame(POSTS, columns=["id", "text", "label"]).assign(day=pd.Timestamp("2020-01-02"))
    assert posts(read_file(table.to_parquet(), "posts.parquet")[0]) == POSTS
    entries = [
        {"id": "007", "text": "NA", "label": True},
        {"id": int(POSTS[1][0]), "text": POSTS[1][1], "label": False},
    ]
    assert posts(read_file(json_lines([*entries, {"id": 9, "text": "null"}]), "posts.jsonl")[0]) == POSTS


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\ufeff")).filter(str.strip), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_caption_survives_any_separator(tmp_path_factory, captions, separator, quoting):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, quoting=quoting).writerows([("id", "text"), *enumerate(captions)])
    rows, _ = read(write_files(tmp_path_factory.mktemp("data"), {"posts.csv": file.getvalue()}))
    assert [row["caption"] for row in rows] == [caption.strip() for caption in captions]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (b"text\nhello\ncaf\xe9\n", {}, r"posts\.csv, line 3: the text is not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "line 1: the text is not UTF-8"),
        ('text,label\nhello,0\n"never closed,1\nbye,0\n', {}, "line 3: a quoted cell"),
        ("hello,0\nbye,1\n", {}, "no header .* starts with 'hello,0'"),
        ("type,body\ncomment,hello\n", {}, "no header .* starts with 'type,body'"),
        ("text,split\na,train\nb,eval\n", {}, "The split 'eval' has no role"),
        ("text,label\na,0\nb,1\nc,-1\n", {"positive": "1"}, "-1 may mean unlabelled"),
        ("text,label\na,0.83\nb,1\n", {"positive": "1"}, "are scores"),
        ("image,body\na.png,今日はいい天気\n", {}, "'body' looks like the text column"),
        ("text,text\na,b\n", {}, "two columns named 'text'"),
        ("text,caption\na,b\n", {}, "Choose with data.text_column"),
        ("text,media\na,b.png\n", {}, "'media' looks like the image column"),
        ("image,words\na.png,what a fine day\n", {}, "'words' looks like the text column"),
        (CLEAN, {"id_column": "key"}, "the columns of posts.csv are: id, text, label, team"),
        (CLEAN, {"label_column": "verdict"}, "No column of labels"),
        (CLEAN, {"positive": "2"}, "names '2', but the labels of posts.csv are '0', '1'"),
        pytest.param("text\n" + "a" * 1_000_001, {}, "line 2 is longer than the limit", id="long line"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused_with_its_cause(read_file, content, settings, message):
    with pytest.raises(UserError, match=message):
        read_file(content, **settings)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("2,tea, cake,,1", "5 cells"),
        ("2,tea", "2 cells"),
        (",tea,,1", "`id` is missing"),
        ("2,,,1", "neither text nor a picture"),
        ("2,tea,empty.png,1", "not a picture"),
        ("2,tea,../outside.png,1", "outside the dataset"),
        ("2,tea,{top}/outside.png,1", "outside the dataset"),
        ("2,tea,link.png,1", "outside the dataset"),
        ("2,tea,https://example.org/a.png,1", "does not fetch"),
    ],
)
def test_a_bad_row_is_rejected_with_its_line(tmp_path, line, reason):
    table = f'id,text,image,label\n1,"two\nlines",{tmp_path}/data/a.png,0\n{line.format(top=tmp_path)}\n'
    write_files(
        tmp_path, {"data/posts.csv": table, "data/a.png": PICTURE, "data/empty.png": "", "outside.png": PICTURE}
    )
    (tmp_path / "data/link.png").symlink_to(tmp_path / "outside.png")
    (row,), (reject,) = read(tmp_path / "data")
    assert row["image"] == PICTURE and reject["origin"] == "posts.csv, line 4" and reason in reject["reason"]


@pytest.mark.parametrize(
    ("column", "labels", "positive", "numbers"),
    [
        ("label", ["1e+00", "0.00", "\uff11", "#DIV/0!"], None, [1, 0, 1, None]),
        ("label", ["Yes", "no"], None, [1, 0]),
        ("label", ["non-hateful", "HATEFUL", "not_hateful"], None, [0, 1, 0]),
        ("label", ["safe", "toxic", "n/a"], None, [0, 1, None]),
        ("label", ["0", "1", "2"], 0, [1, 0, 0]),
        ("label", ["spam", "Rude ", "none"], ["rude", "spam"], [1, 1, 0]),
        ("is_safe", ["true", "false"], False, [0, 1]),
        ("isSafe", ["true", "false"], None, None),
        ("nontoxic", ["1", "0"], None, None),
        ("flagged", ["1", "0"], None, [1, 0]),
        ("label", ["0", "1", "2"], None, None),
        ("label", ["1", "2"], None, None),
        ("label", ["pos", "neg"], None, None),
        ("label", ["hate", "offensive", "normal"], None, None),
    ],
)
def test_the_harmful_labels_are_named_or_evident(read_file, column, labels, positive, numbers):
    table = f"text,{column}\n" + "".join(f"hello,{label}\n" for label in labels)
    if numbers is None:
        with pytest.raises(UserError, match="Say which are harmful"):
            read_file(table, label_column=column)
    else:
        assert [row["label"] for row in read_file(table, label_column=column, positive=positive)[0]] == numbers


def test_more_than_two_labels_are_classes_unless_one_is_rare_enough_to_be_a_slip(read_file, tmp_path):
    table = "text,label\n" + "a,10\nb,2.0\nc,0\nd,\n" * 10
    assert [row["label"] for row in read_file(table)[0][:4]] == [2, 1, 0, None]
    assert open_source(str(tmp_path)).classes == ("0", "2", "10")
    with pytest.raises(UserError, match=r"'2', 'spma'\. Say which"):
        read_file(table + "e,spma\n")
    named = ["2", "0", "absent", "10"]
    assert [row["label"] for row in read_file(table, classes=named)[0][:4]] == [3, 0, 1, None]
    with pytest.raises(UserError, match="has the label 'spma'"):
        read_file(table + "e,spma\n", classes=named)


@given(
    st.lists(st.tuples(st.text(st.characters(codec="utf-8")).filter(str.strip), st.none() | st.booleans()), min_size=1)
)
def test_any_post_survives_json_lines_and_parquet(tmp_path_factory, given_posts):
    entries = [{"text": text, "label": label} for text, label in given_posts]
    lines = "\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries)
    for name, content in {"a.jsonl": lines, "a.parquet": pd.DataFrame(entries).to_parquet()}.items():
        rows, _ = read(write_files(tmp_path_factory.mktemp("data"), {name: content}))
        assert [(row["caption"], row["label"]) for row in rows] == [(text.strip(), own) for text, own in given_posts]


def test_settings_name_unusual_columns_and_a_folder_of_pictures_elsewhere(read_file, tmp_path):
    write_files(tmp_path, {"elsewhere/a.png": PICTURE})
    table = "text,body,media,OCR,verdict\nignored,hello,a.png,menu,1\nignored,,a.png,,0\n"
    names = {"text_column": "body", "image_column": "media", "label_column": "verdict"}
    rows, _ = read_file(table, "export/posts.csv", images=str(tmp_path / "elsewhere"), **names)
    assert posts(rows) == [("1", "hello", 1), ("2", "", 0)]
    assert [(row["image"], row["ocr"]) for row in rows] == [(PICTURE, "menu"), (PICTURE, "")]


def test_a_split_column_and_a_file_for_each_split_agree_in_a_folder_or_a_zip(tmp_path):
    one = "id,image,split,label\n1,a.png,Test,\n2,a.png,training,1\n3,a.png,validation,0\n"
    several = {"test.csv": "id,image\n1,a.png", "memes_train.tsv": "id\timage\tlabel\n2\ta.png\t1"}
    several |= {"validation.jsonl": '{"id": 3, "image": "a.png", "label": 0}', "._test.csv": "\0"}
    write_files(tmp_path / "one", {"posts.csv": one, "pictures/a.png": PICTURE})
    write_files(tmp_path / "top/several", several | {"pictures/a.png": PICTURE, "../__MACOSX/test.csv": "\0"})
    archive = shutil.make_archive(str(tmp_path / "memes"), "zip", tmp_path / "top")
    for path in (tmp_path / "one", tmp_path / "top/several", archive):
        assert sorted((row["id"], row["split"], row["label"], row["image"]) for row in read(path)[0]) == [
            ("1", "test", None, PICTURE),
            ("2", "train", 1, PICTURE),
            ("3", "validation", 0, PICTURE),
        ]


@pytest.mark.parametrize(
    "names", [("a.csv", "b.csv"), ("train.csv", "train.tsv"), ("train.csv", "train (1).csv"), ("train.csv", "eval.csv")]
)
def test_tables_that_may_be_doubled_or_left_out_are_refused(tmp_path, names):
    with pytest.raises(UserError, match="several tables"):
        read(write_files(tmp_path, dict.fromkeys(names, CLEAN)))


def test_folders_give_pictures_their_split_and_class(tmp_path):
    names = ["Train/Hateful/1.png", "Train/not_hateful/old/1.JPG", "Train/new.png", "test/hateful/1.png"]
    rows, rejects = read(write_files(tmp_path, {f"memes/{name}": PICTURE for name in [*names, "test/._1.png"]}))
    assert not rejects and {row["id"]: (row["split"], row["label"]) for row in rows} == {
        f"memes/{name}": own
        for name, own in zip(names, [("train", 1), ("train", 0), ("train", None), ("test", 1)], strict=True)
    }


@pytest.mark.parametrize("other", ["eval/hateful/1.png", "hateful/test/1.png"])
def test_a_folder_that_may_be_a_split_or_a_class_is_refused(tmp_path, other):
    with pytest.raises(UserError, match="Arrange"):
        read(write_files(tmp_path, {"train/hateful/1.png": PICTURE, other: PICTURE}), positive="hateful")


def test_labels_need_no_meaning_where_they_are_not_used(tmp_path):
    write_files(tmp_path, {"cats/1.png": PICTURE, "dogs/1.png": PICTURE})
    assert [record.label for record in open_source(str(tmp_path), labelled=False).records()] == [None, None]
    assert open_source(str(tmp_path), Data(positive="dogs")).classes == ("cats", "dogs")


def test_a_zip_that_expands_past_the_limit_is_refused_unopened(tmp_path):
    with zipfile.ZipFile(tmp_path / "memes.zip", "w") as archive:
        archive.writestr("posts.csv", CLEAN)
        archive.getinfo("posts.csv").file_size = 2**30
    with pytest.raises(UserError, match="100 times its size"):
        read(tmp_path / "memes.zip")
