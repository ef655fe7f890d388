"""Listing the garments in VITON-HD, in DressCode and in a directory of photos."""

import json

import pytest

from splatwear import SplatwearError
from splatwear.garments.garment import find_garments


def create_empty_files(directory, *relative_paths):
    for relative_path in relative_paths:
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def test_find_garments_reads_viton_hd_masks_and_tags(tmp_path):
    create_empty_files(tmp_path, "test/cloth/1_00.jpg", "test/cloth-mask/1_00.jpg", "test/image/1_00.jpg")
    tags = [{"tag_name": "item", "tag_category": "Polo"}, {"tag_name": "sleeveLength", "tag_category": "Long"}]
    annotations = {"data": [{"file_name": "1_00.jpg", "tag_info": tags}]}
    (tmp_path / "test/vitonhd_test_tagged.json").write_text(json.dumps(annotations))
    ((name, garment),) = find_garments(tmp_path, None).items()
    assert (name, garment.words, garment.mask.parent.name) == ("test/1_00", "Long Polo", "cloth-mask")


def test_find_garments_reads_dresscode_categories_and_captions(tmp_path):
    create_empty_files(tmp_path, "dresses/images/7_1.jpg", "dresses/images/7_0.jpg", "lower_body/images/8_1.jpg")
    (tmp_path / "dresses/dc_caption.txt").write_bytes(b"\xef\xbb\xbf7_1.jpg a red dress\r\n\r\n")
    actual = {name: (garment.category, garment.words) for name, garment in find_garments(tmp_path, None).items()}
    assert actual == {"dresses/7_1": ("dress", "a red dress"), "lower_body/8_1": ("lower", "pants")}
    assert list(find_garments(tmp_path, "lower")) == ["lower_body/8_1"]


def test_find_garments_pairs_back_photos_and_skips_hidden_files(tmp_path):
    create_empty_files(tmp_path, "a.JPG", "a_back.png", "._a.jpg", "b.png")
    actual = {name: garment.back for name, garment in find_garments(tmp_path, "upper").items()}
    assert actual == {"a": tmp_path / "a_back.png", "b": None}


def test_find_garments_requires_category_for_photo_directory(tmp_path):
    create_empty_files(tmp_path, "a.JPG", "b.png")
    with pytest.raises(SplatwearError, match="Pass --category"):
        find_garments(tmp_path, None)


def test_find_garments_accepts_photos_named_like_dataset_directories(tmp_path):
    create_empty_files(tmp_path, "images.jpg", "cloth.jpg")
    assert list(find_garments(tmp_path, "upper")) == ["cloth", "images"]
