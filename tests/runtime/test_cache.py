import multiprocessing
import os
import pickle
import resource
import signal
import stat
import time
import warnings
from pathlib import Path

import pytest

from torchfuse.errors import TorchfuseError
from torchfuse.runtime.cache import KernelCache, cache_key

NOBODY = 65534


@pytest.fixture
def cache(tmp_path):
    return KernelCache(tmp_path / "my caché")


def entries(cache):
    return sorted(cache.path.glob("*.torchfuse"))


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def exit_code(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


def test_round_trip_through_a_pickled_copy(cache):
    assert cache.get("key") is None
    cache.put("key", b"\0data")
    cache.put("../empty", b"")
    copy = pickle.loads(pickle.dumps(cache))
    assert (copy.get("key"), copy.get("../empty"), copy.get("other")) == (b"\0data", b"", None)


def test_keys_keep_their_parts_apart():
    splits = [("ab",), ("a", "b"), ("ab", ""), ("a\0b",), ('a", "b',), ("b", "a")]
    assert len({cache_key(*parts) for parts in splits}) == len(splits)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:32], lambda b: b[:-1], lambda b: b + b"!", lambda b: b[::-1]],
    ids=["empty", "digest only", "truncated", "extended", "garbage"],
)
def test_a_damaged_entry_is_a_miss_until_it_is_replaced(cache, damage):
    cache.put("key", b"data")
    [entry] = entries(cache)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"data")
    assert cache.get("key") == b"data"


def test_swapped_entries_are_misses(cache):
    cache.put("a", b"first")
    cache.put("b", b"second")
    one, other = entries(cache)
    contents = one.read_bytes(), other.read_bytes()
    other.write_bytes(contents[0])
    one.write_bytes(contents[1])
    assert (cache.get("a"), cache.get("b")) == (None, None)


def test_what_it_makes_is_private_under_any_umask(cache):
    previous = os.umask(0)
    try:
        cache.put("key", b"data")
    finally:
        os.umask(previous)
    assert stat.S_IMODE(cache.path.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in cache.path.iterdir()} == {0o600}


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777], ids=oct)
def test_a_folder_that_others_can_write_is_refused_and_left_alone(cache, mode):
    cache.put("key", b"data")
    cache.path.chmod(mode)
    for use in (lambda: cache.get("key"), lambda: cache.put("key", b"new")):
        with pytest.raises(TorchfuseError, match="writable by other users"):
            use()
    assert stat.S_IMODE(cache.path.stat().st_mode) == mode


def test_another_users_folder_is_refused(cache, monkeypatch):
    cache.put("key", b"data")
    monkeypatch.setattr(os, "geteuid", lambda: cache.path.stat().st_uid + 1)
    with pytest.raises(TorchfuseError, match="belongs to another user"):
        cache.get("key")


def test_a_kill_in_mid_write_keeps_the_old_entry_and_its_litter_is_cleaned_up(cache):
    def die_writing():
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        cache.put("key", bytes(100_000))

    cache.put("key", b"old")
    assert exit_code(die_writing) == -signal.SIGKILL
    assert cache.get("key") == b"old"
    [litter] = cache.path.glob("*.partial")
    assert litter.stat().st_size == 1000

    always_scanning = KernelCache(cache.path, max_bytes=8192)
    always_scanning.put("other", b"data")
    assert litter.exists(), "a recent temporary may still have a writer"
    age(litter, 2 * 3600)
    always_scanning.put("other", b"data")
    assert not litter.exists()


def fill_up():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def make_read_only():
    if os.geteuid() == 0:  # Mode bits do not stop root.
        for path in [Path(), *Path().iterdir()]:
            os.chown(path, NOBODY, NOBODY)
        os.setuid(NOBODY)
    Path().chmod(0o500)


@pytest.mark.parametrize("fault", [fill_up, make_read_only])
def test_an_unwritable_folder_warns_once_and_still_serves(cache, fault):
    def use_under_fault():
        os.chdir(cache.path)  # An unprivileged user may not pass through the folders above.
        here = KernelCache(Path())
        fault()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            here.put("a", bytes(100_000))
            here.put("b", bytes(100_000))
        assert ["cannot write" in str(warning.message) for warning in caught] == [True]
        assert (here.get("key"), here.get("a")) == (b"old", None)

    cache.put("key", b"old")
    assert exit_code(use_under_fault) == 0
    assert not list(cache.path.glob("*.partial"))


def test_a_path_that_is_not_a_folder_warns(cache):
    cache.path.touch(0o600)
    with pytest.warns(UserWarning, match="cannot write"):
        cache.put("key", b"data")
    assert cache.get("key") is None


def test_size_stays_bounded_across_instances_and_the_users_files_stay(tmp_path):
    own = [tmp_path / name for name in ("notes.torchfuse", "a" * 64, "draft.partial")]
    for file in own:
        file.write_bytes(bytes(500_000))
        age(file, 10**6)
    for number in range(150):
        cache = KernelCache(tmp_path, max_bytes=400_000)
        cache.put(str(number), bytes(10_000))
        used = sum(file.stat().st_size for file in tmp_path.iterdir() if file not in own)
        assert used <= cache.max_bytes
    assert used > cache.max_bytes / 2
    assert all(file.exists() for file in own)


def test_the_least_recently_used_go_first(cache):
    for number in range(4):
        cache.put(str(number), bytes(10_000))
        for entry in entries(cache):
            age(entry, time.time() - entry.stat().st_mtime + 100)
    cache.get("0")
    KernelCache(cache.path, max_bytes=40_000).put("4", bytes(10_000))
    assert [key for key in "01234" if cache.get(key)] == ["0", "3", "4"]


def test_most_puts_do_not_scan_the_folder(tmp_path, monkeypatch):
    scans = []
    iterdir = Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: scans.append(path) or iterdir(path))
    cache = KernelCache(tmp_path, max_bytes=1 << 20)
    for number in range(100):
        cache.put(str(number), bytes(1000))
    assert 1 <= len(scans) <= 4
