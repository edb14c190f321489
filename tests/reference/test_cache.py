import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mm_conformance.storage.cache import Cache
from testbed.fakes.project import Project

KEY = "ab" * 32


def verdicts(outcome):
    return [{**case, "timing": None} for case in outcome.results["cases"]]


def test_a_hit_gives_the_verdict_of_a_miss_and_loads_no_model(tmp_path):
    project, calls = Project(tmp_path), tmp_path / "calls"
    project.model(reference={"calls": str(calls)})
    cold = verdicts(project.run(fault="drift", when="birch"))
    calls.unlink()
    assert verdicts(project.run(fault="drift", when="birch")) == cold
    assert [case["status"] for case in cold] == ["pass", "fail", "pass"]
    assert not calls.exists()


def test_a_target_whose_near_ties_fall_otherwise_still_hits(tmp_path):
    def answers():
        return [line for line in (project.out / "recording.jsonl").open() if '"answers"' in line]

    def ids():
        return [line.split('"top_ids"')[1].split('"top_logprobs"')[0] for line in answers()]

    project, calls = Project(tmp_path, cases=["apple"]), tmp_path / "calls"
    project.model(reference={"calls": str(calls)})
    first, first_ids = project.run(noise=0.1).cases["apple"], ids()
    calls.unlink()
    assert project.run(noise=0.7).cases["apple"]["text"] == first["text"]
    assert ids() != first_ids
    assert not calls.exists()


def test_damaged_entries_are_computed_again_and_healed(tmp_path):
    project, calls = Project(tmp_path), tmp_path / "calls"
    project.model(reference={"calls": str(calls)})
    sound = verdicts(project.run())
    entries = sorted((tmp_path / "cache").rglob("*.npz"))
    contents = [path.read_bytes() for path in entries]
    for number, (path, content) in enumerate(zip(entries, contents, strict=True)):
        middle = len(content) // 2
        flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        path.write_bytes([b"", content[:middle], flipped, contents[number - 1]][number % 4])
    assert verdicts(project.run()) == sound
    calls.unlink()
    assert verdicts(project.run()) == sound
    assert not calls.exists()


def test_a_pickle_in_the_cache_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    cache = Cache(tmp_path, 1)
    cache.put(KEY, {"values": np.zeros(3)})
    (path,) = tmp_path.rglob("*.npz")
    np.savez(path, json=np.array([Trap()]))
    assert cache.get(KEY) is None
    path.write_bytes(pickle.dumps(Trap()))
    assert cache.get(KEY) is None
    assert not (tmp_path / "sprung").exists()


def test_the_least_recently_used_go_first_and_so_do_a_killed_jobs_drafts(tmp_path):
    cache, keys = Cache(tmp_path, 1), [f"{n:064}" for n in range(6)]
    for age, key in enumerate(keys):
        cache.put(key, {"values": np.zeros(300_000, np.uint8)})
        os.utime(next(tmp_path.rglob(f"{key}.npz")), (age, age))
    abandoned, under_way = cache.folder / "00/.old.tmp", cache.folder / "00/.new.tmp"
    for draft in (abandoned, under_way):
        draft.touch()
    os.utime(abandoned, (0, 0))
    (download := tmp_path / "assets" / f".{keys[0]}.0a1b2c3d.tmp").parent.mkdir()
    download.touch()
    os.utime(download, (0, 0))
    cache.get(keys[0])
    cache.prune()
    assert [bool(cache.get(key)) for key in keys] == [True, False, False, False, True, True]
    assert not download.exists()
    assert (abandoned.exists(), under_way.exists()) == (False, True)


def test_jobs_that_share_a_cache_only_ever_read_whole_entries(tmp_path):
    def job(number):
        cache = Cache(tmp_path, 100)
        for _ in range(30):
            cache.put(KEY, {"values": np.full(50_000, number), "writer": number})
            cache.prune()
            entry = cache.get(KEY)
            assert (entry["values"] == entry["writer"]).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(4)))


def test_a_cache_that_cannot_be_written_costs_no_verdict(tmp_path):
    project = Project(tmp_path)
    (tmp_path / "file").touch()
    outcome = project.run("--cache-dir", "file/cache")
    assert outcome.code == 0
    assert "cache was not kept" in outcome.output
