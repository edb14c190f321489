from types import SimpleNamespace

import pytest

from mm_conformance.worker.capacity import are_cores_idle, free_memory, usable_cores


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    "files",
    [
        {"sys/fs/cgroup/cpu.max": "150000 100000"},
        {"proc/self/cgroup": "0::/jobs/one", "sys/fs/cgroup/jobs/cpu.max": "200000 100000"},
        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "20", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "10"},
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert usable_cores(machine(tmp_path / "free", {"sys/fs/cgroup/cpu.max": "max 100000"})) == 64
    assert usable_cores(machine(tmp_path / "limited", files)) == 2


def test_a_containers_limit_bounds_the_free_memory(tmp_path):
    files = {
        "proc/meminfo": "MemAvailable: 64000000 kB",
        "sys/fs/cgroup/memory.max": "9000000000",
        "sys/fs/cgroup/memory.stat": "anon 1000000000\nfile 7000000000",
    }
    assert free_memory(machine(tmp_path, files)) == 8e9


@pytest.mark.parametrize(("ticks", "is_idle"), [(150, True), (38, True), (20, False)])
def test_cores_are_idle_while_others_leave_enough_of_them(tmp_path, monkeypatch, ticks, is_idle):
    def idle_for(count):
        return machine(tmp_path, {"proc/stat": f"cpu  1 2 3 {count} 4 5\ncpu0 1 2 3 4 5"})

    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr("time.sleep", lambda _: idle_for(1000 + ticks))
    assert are_cores_idle(idle_for(1000)) is is_idle


def test_the_threads_that_an_engines_image_asks_for_do_not_bind_the_reference(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert usable_cores(tmp_path) == 1
    monkeypatch.setenv("MM_CONFORMANCE_IMAGES_THREADS", "1")
    assert usable_cores(tmp_path) == 8


def test_macos_tells_its_free_memory_without_proc(tmp_path, monkeypatch):
    (program := tmp_path / "vm_stat").write_text(
        "#!/bin/sh\ncat <<END\nMach Virtual Memory Statistics: (page size of 16384 bytes)\n"
        "Pages free:     1000.\nPages active:   50000.\nPages inactive:   200.\n"
        "Pages speculative:  30.\nPages wired down:  70000.\nEND\n"
    )
    program.chmod(0o755)
    monkeypatch.setattr("mm_conformance.worker.capacity._VM_STAT", program)
    monkeypatch.setattr("mm_conformance.worker.capacity.sys", SimpleNamespace(platform="darwin"))
    assert free_memory(tmp_path) == 1230 * 16384
