"""The limits that containers and systemd units set, read from folders that are laid out as Linux lays them out."""

from types import SimpleNamespace

import pytest

from warmslot import machine

GB = 10**9
HOST_CORES, HOST_BYTES = 16, 24 * GB
V1_NO_LIMIT = 9223372036854771712
UNIT = r"/system.slice/llm\x2dserver.service"


@pytest.fixture
def limits(tmp_path, monkeypatch):
    """Takes the process's groups, the mounts as (top group, folder, v1's controllers), and the files' contents."""
    monkeypatch.setattr(machine, "PROC", tmp_path)
    monkeypatch.setattr("warmslot.kernels.cpu.runtime.cores.DEVICES", tmp_path)
    monkeypatch.setattr("warmslot.kernels.cpu.runtime.darwin.sysctl", lambda name: b"")
    monkeypatch.setattr("psutil.cpu_count", lambda logical: HOST_CORES)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(2 * HOST_CORES), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=HOST_BYTES))

    def read(groups, mounts, files):
        lines = ["21 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
        for top, folder, controllers in mounts:
            places = (str(path).replace("\\", r"\134").replace(" ", r"\040") for path in (top, tmp_path / folder))
            kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw,nsdelegate"
            lines.append(f"30 21 0:26 {' '.join(places)} rw,nosuid shared:9 - {kind}")
        for name, content in (files | {"cgroup": "\n".join(groups), "mountinfo": "\n".join(lines)}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return machine.usable_cores(), machine.available_memory_bytes()

    return read


def test_without_cgroups_the_host_counts(limits):
    assert (machine.usable_cores(), machine.available_memory_bytes()) == (HOST_CORES, HOST_BYTES)


@pytest.mark.parametrize(("quota", "cores"), [(50_000, 1), (150_000, 1), (200_000, 2), (390_000, 3), ("max", 16)])
def test_a_quota_is_rounded_down(limits, quota, cores):
    assert limits(["0::/"], [("/", "v2", "")], {"v2/cpu.max": f"{quota} 100000"})[0] == cores


@pytest.mark.parametrize(("anon", "room"), [(600, 350), (2000, 0)])
def test_in_a_container_the_loaded_weights_are_not_free_memory(limits, anon, room):
    files = {"v2/memory.max": 1000, "v2/memory.high": "max", "v2/memory.stat": f"anon {anon}\nfile 350\nshmem 50"}
    assert limits(["0::/"], [("/", "v2", "")], files)[1] == room


@pytest.mark.parametrize("setting", ["memory.max", "memory.high"])
def test_a_systemd_unit_has_its_own_limits(limits, setting):
    files = {f"v2{UNIT}/{setting}": GB, f"v2{UNIT}/cpu.max": "150000 100000", "v2/memory.stat": f"anon {9 * GB}"}
    files |= {"v2/system.slice/other.service/memory.max": 5}
    assert limits([f"0::{UNIT}"], [("/", "v2", "")], files) == (1, GB)


def test_a_parents_limit_is_shared_with_the_other_groups_below_it(limits):
    files = {"v2/pod/memory.max": 4 * GB, "v2/pod/memory.stat": f"anon {3 * GB}", "v2/pod/cpu.max": "40000 10000"}
    files |= {"v2/pod/ours/memory.max": 2 * GB, "v2/pod/ours/memory.stat": "anon 7", "v2/pod/ours/cpu.max": "max 10000"}
    assert limits(["0::/pod/ours"], [("/", "v2", "")], files) == (4, GB)


@pytest.mark.parametrize("top", ["/", UNIT], ids=["on the host", "in a container"])
def test_v1_counts_beside_a_v2_that_has_no_controllers(limits, top):
    own = UNIT.removeprefix(top.rstrip("/"))
    groups = ["5:cpuset:/", f"4:memory:{UNIT}", f"3:cpu,cpuacct:{UNIT}", "1:name=systemd:/", "0::/"]
    mounts = [("/", "cpuset", "cpuset"), (top, "v1 memory", "memory"), (top, "cpu", "cpu,cpuacct"), ("/", "v2", "")]
    files = {f"cpu{own}/cpu.cfs_quota_us": 250_000, f"cpu{own}/cpu.cfs_period_us": 100_000}
    files[f"v1 memory{own}/memory.limit_in_bytes"] = GB
    files[f"v1 memory{own}/memory.stat"] = "rss 1\nshmem 1\ntotal_cache 900\ntotal_rss 300\ntotal_shmem 20"
    assert limits(groups, mounts, files) == (2, GB - 320)


@pytest.mark.parametrize(("inherited", "room"), [(V1_NO_LIMIT, HOST_BYTES), (GB, GB - 5)])
def test_v1_tells_the_limit_of_a_parent_that_a_container_cannot_see(limits, inherited, room):
    files = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000, "memory/memory.limit_in_bytes": V1_NO_LIMIT}
    files["memory/memory.stat"] = f"hierarchical_memory_limit {inherited}\ntotal_rss 5"
    mounts = [("/pod/ours", "memory", "memory"), ("/pod/ours", "cpu", "cpu")]
    assert limits(["4:memory:/pod/ours", "3:cpu:/pod/ours"], mounts, files) == (HOST_CORES, room)


@pytest.mark.parametrize(("own", "top"), [("/ours", "/theirs"), ("/../ours", "/")])
def test_a_mount_that_shows_another_group_is_ignored(limits, own, top):
    assert limits([f"0::{own}"], [(top, "v2", "")], {"v2/memory.max": 5}) == (HOST_CORES, HOST_BYTES)
