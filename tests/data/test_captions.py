"""Caption files and prompt files."""

import json

import pytest

from straightflow import StraightflowError
from straightflow.data import read_data
from straightflow.data.prompts import read_prompts

IMAGES = {"a.png": 1, "b.png": 2}
CAPTIONS = ["une boîte, rouge", "a box"]


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "\ufeffune boîte, rouge\r\n", "b.TXT": "a box"},
        {"metadata.csv": 'file_name,text\nb.png,a box\na.png,"une boîte, rouge"\n'},
        {"metadata.csv": "file_name;text\na.png;une boîte, rouge\nb.png;a box\n"},
        {"Metadata.CSV": 'File_Name, Caption\na.png, "une boîte, rouge"\nb.png, a box\n'},
        {"metadata.csv": 'Captions\n\nfile_name,text\na.png,"une boîte, rouge"\nb.png,a box\n'},
        {"metadata.parquet": {"file_name": list(IMAGES), "text": CAPTIONS}},
        {"metadata.parquet": {"file_name": list(IMAGES), "text": [[x, "y"] for x in CAPTIONS]}},
        {
            "metadata.jsonl": '{"file_name": "a.png", "text": ["une boîte, rouge", "another"]}\n\n'
            '{"file_name": "b.png", "text": "a box"}'
        },
    ],
)
def test_caption_files_as_users_save_them(write_files, files):
    assert read_data(write_files(IMAGES | files)).captions() == CAPTIONS


def test_a_shard_with_lists_of_captions(write_files, encode_png):
    columns = {"image": [encode_png(1)] * 2, "Caption": [[x, "another"] for x in CAPTIONS]}
    assert read_data(write_files({"a.parquet": columns})).captions() == CAPTIONS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", "file_name,text\na.png,a box, red\n", "Line 2.*quotes"),
        ("metadata.csv", 'file_name,text\na.png,"a box\nb.png,a cat\n', "line 2 is not closed"),
        ("metadata.csv", "a.png,a box\n", "no header"),
        ("metadata.csv", "file_name,text\nc.png,a box\n", "'c.png', matches"),
        ("metadata.jsonl", '{"file_name": "a.png"}\n{"text": ', "line 2"),
        ("a.txt", "a box".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_invalid_caption_file_is_refused_by_its_cause(write_files, name, content, message):
    data = read_data(write_files(IMAGES | {name: content}))
    with pytest.raises(StraightflowError, match=message):
        data.captions()


def test_coco_gives_the_caption_of_lowest_id(write_files):
    document = {
        "images": [{"id": 1, "file_name": "../a.png"}],
        "annotations": [
            {"id": 10, "image_id": 1, "caption": "second"},
            {"id": 9, "image_id": 1, "caption": " the\nfirst"},
        ],
    }
    name = "annotations/captions_val2017.json"
    data = read_data(write_files({name: json.dumps(document), "val2017/a.png": 3}) / name)
    assert (data.values.max(), data.captions()) == (3, ["the first"])


def test_prompts_are_the_non_blank_lines(write_files):
    root = write_files({"a.txt": "\ufeff a cat \r\n\r\na dog\ra fox"})
    assert read_prompts(root / "a.txt") == ["a cat", "a dog", "a fox"]
