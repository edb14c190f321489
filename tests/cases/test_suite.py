"""Finding, selecting and sharding cases, and the config file that names them."""

import unicodedata

import pytest

from mm_conformance.cases.shards import cases_of_shard, shard
from mm_conformance.cases.suite import load_suite, select
from mm_conformance.errors import InputError
from mm_conformance.settings.config import Config
from mm_conformance.settings.loading import load_config
from mm_conformance.settings.policy import KnownFailure, Policy
from mm_conformance.settings.target import Target

TEXT = {"prompt": "x"}


def ids(cases):
    return [case.id for case in cases]


@pytest.fixture
def cases(folder):
    folder.write({"prompt": "x", "asset": "../a.png", "tags": ["quick"]}, "image/a.json")
    folder.write({"prompt": "x", "asset": "../b.png"}, "image/b[1].json")
    folder.write(TEXT | {"tags": ["quick"]}, "plain.json")
    return folder.load()


def test_an_id_is_the_path_below_the_folder(folder):
    for name in ("b/Loud.JSON", "a.v2.json", unicodedata.normalize("NFD", "é t.json")):
        folder.write(TEXT, name)
    assert ids(folder.load()) == ["a.v2", "b/Loud", "é t"]
    assert ids(folder.load(cases=(str(folder.path / "b/Loud.JSON"),))) == ["Loud"]


def test_other_json_files_are_not_cases(folder):
    folder.write(TEXT)
    others = ["mm-conformance.json", "gpu.mm-conformance.json", "case.schema.json", "._case.json"]
    for name in [
        *others,
        ".vscode/a.json",
        "__MACOSX/a.json",
        "out/results.json",
        "out/summary.md",
    ]:
        folder.write("[]", name)
    assert ids(folder.load()) == ["case"]


def test_a_file_named_twice_is_one_case(folder):
    assert ids(folder.load(cases=(str(folder.path), str(folder.write(TEXT))))) == ["case"]


def test_two_files_cannot_share_an_id(folder):
    files = (str(folder.write(TEXT, name)) for name in ("a/x.json", "b/x.json"))
    with pytest.raises(InputError, match="both have the id 'x'"):
        folder.load(cases=tuple(files))


def test_a_folder_is_read_once_however_many_links_lead_to_it(folder):
    folder.write(TEXT, "a/case.json")
    (folder.path / "a" / "up").symlink_to("..")
    (folder.path / "b").symlink_to("a")
    assert ids(folder.load()) == ["a/case"]


@pytest.mark.parametrize("source", ["no-such-folder", "@smok"])
def test_a_missing_source_is_refused(folder, source):
    with pytest.raises(InputError, match="no such file, folder or suite"):
        folder.load(cases=(source,))


def test_a_folder_without_cases_is_refused(folder):
    with pytest.raises(InputError, match=r"holds no \.json case"):
        folder.load()


@pytest.mark.parametrize(
    ("only", "tags", "expected"),
    [
        ([], [], ["image/a", "image/b[1]", "plain"]),
        (["image/*"], [], ["image/a", "image/b[1]"]),
        (["image/b[1]", "plain"], [], ["image/b[1]", "plain"]),
        ([], ["quick"], ["image/a", "plain"]),
        ([], ["text"], ["plain"]),
        (["image/*"], ["quick"], ["image/a"]),
    ],
)
def test_selection(cases, only, tags, expected):
    assert ids(select(cases, only, tags)) == expected


@pytest.mark.parametrize(
    ("only", "tags", "message"),
    [
        (["plain", "video/*"], [], "matches no case"),
        ([], ["quik"], "Did you mean 'quick'"),
        (["plain"], ["image"], "no case matches both"),
    ],
)
def test_a_selection_that_misses_is_refused(cases, only, tags, message):
    with pytest.raises(InputError, match=message):
        select(cases, only, tags)


def test_shards_cover_every_case_once_and_evenly():
    cases = load_suite(Config(cases=("@standard",)))
    for count in (1, 2, 3, 7, len(cases)):
        shards = [ids(shard(cases, f"{n + 1}/{count}")) for n in range(count)]
        assert sorted(name for names in shards for name in names) == sorted(ids(cases))
        assert max(map(len, shards)) - min(map(len, shards)) <= 1
        assert sorted(shards[0]) == sorted(ids(shard(cases[::-1], f"1/{count}")))


@pytest.mark.parametrize("text", ["0/2", "3/2", "2", "a/b", "1/4"])
def test_a_bad_shard_is_refused(cases, text):
    with pytest.raises(InputError, match="--shard"):
        cases_of_shard(cases, Config(shard=text))


def test_paths_in_a_config_are_relative_to_it(folder):
    (folder.path / "weights").mkdir()
    settings = {
        "cases": ["sub", "@smoke"],
        "model": "weights",
        "allow_paths": ["../media"],
        "targets": [{"engine": "vllm", "model": "org/name", "options": {"max_num_seqs": 2}}],
        "policy": {"tolerance": "2"},
        "known_failures": [{"case": "video/*", "reason": "Not ported."}],
    }
    assert load_config(folder.write(settings, "mm-conformance.json")) == Config(
        file=str(folder.path / "mm-conformance.json"),
        cases=(str(folder.path / "sub"), "@smoke"),
        model=str(folder.path / "weights"),
        allow_paths=(str(folder.path.parent / "media"),),
        targets=(Target(engine="vllm", model="org/name", options={"max_num_seqs": 2}),),
        policy=Policy(tolerance=2, known_failures=(KnownFailure("video/*", "Not ported."),)),
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": [{"engin": "vllm"}]}, r"targets\[0\].engin: unknown field. Did you mean"),
        ({"known_failures": [{"case": "a"}]}, "'reason' is a required property"),
        ({"policy": {"accept": ["everything"]}}, r"policy.accept\[0\]"),
    ],
)
def test_a_mistake_in_a_config_names_its_place(folder, settings, message):
    with pytest.raises(InputError, match=message):
        load_config(folder.write(settings, "mm-conformance.json"))
