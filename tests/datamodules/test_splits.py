"""Test finding the identities in a dataset, splitting them and pairing them."""

import itertools
import json
import random

import pytest

from splatwear import SplatwearError
from splatwear.datamodules.double_swap import DoubleSwapData
from splatwear.datamodules.splits import create_pairs, find_identities, split_by_file, split_held_out
from tests.fixtures.avatars import COARSE_DETAIL


@pytest.mark.parametrize("seed", range(20))
def test_training_and_held_out_pairs_have_disjoint_identities(seed):
    rng = random.Random(seed)
    identities = [
        tuple((person, outfit) for outfit in range(rng.randint(1, 3))) for person in range(rng.randint(4, 12))
    ]
    train_pairs, val_pairs = (create_pairs(split, rng.randint(1, 20)) for split in split_held_out(identities))
    train_people = {person for pair in train_pairs for person, _ in pair}
    assert train_people.isdisjoint(person for pair in val_pairs for person, _ in pair)
    assert all(subject[0] != partner[0] for subject, partner in train_pairs + val_pairs)
    assert {subject for pair in train_pairs + val_pairs for subject in pair} == set(itertools.chain(*identities))


def test_find_identities_groups_subdirectory_and_skips_duplicates_and_hidden_files(tmp_path):
    files = {"a.glb": 1, "a copy.GLB": 1, "._a.glb": 2, "b/work.glb": 3, "b/home.ply": 4, "c.avatar": 5, "c.json": 6}
    for name, content_id in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"extras": content_id}))
    content_ids = [
        sorted(json.loads(subject.path.read_text())["extras"] for subject in identity)
        for identity in find_identities(tmp_path, COARSE_DETAIL).values()
    ]
    assert sorted(content_ids) == [[1], [3, 4], [5]]
    with pytest.raises(SplatwearError, match=r"at least 4 people.*there are 3"):
        DoubleSwapData(tmp_path).setup("fit")


def test_find_identities_separates_people_with_same_outfit_names(tmp_path):
    for person, outfit in itertools.product("ab", ("suit", "casual")):
        (tmp_path / person / outfit).mkdir(parents=True)
        (tmp_path / person / outfit / f"{outfit}.obj").write_text(f"# {person} {outfit}")
    person_directories = [
        [subject.path.parts[-3] for subject in identity]
        for identity in find_identities(tmp_path, COARSE_DETAIL).values()
    ]
    assert sorted(person_directories) == [["a", "a"], ["b", "b"]]


@pytest.mark.parametrize(
    "content",
    [b"0001\n0003\n", b"\xef\xbb\xbf1\r\n\r\n3 \r\n", b'"0001",a\n0003,b\n0001'],
    ids=["text", "bom-crlf-unpadded", "csv-with-duplicate"],
)
def test_split_by_file_selects_listed_names_and_rejects_unknown_name(tmp_path, content):
    identity_by_name = {f"{index:04}": (index,) for index in range(5)}
    split_file = tmp_path / "test.txt"
    split_file.write_bytes(content)
    assert split_by_file(split_file, identity_by_name) == ([(0,), (2,), (4,)], [(1,), (3,)])
    split_file.write_bytes(content + b"\n0009")
    with pytest.raises(SplatwearError, match="such as '0009'"):
        split_by_file(split_file, identity_by_name)
