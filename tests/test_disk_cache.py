import os
import stat

import pytest

from autotune import disk_cache, paths


def test_a_damaged_entry_is_a_miss():
    disk_cache.put("key", b"contents")
    assert disk_cache.get("key") == b"contents"
    [entry] = (paths.cache() / "entries").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert disk_cache.get("key") is None


def test_the_least_recently_used_entry_goes_first():
    small = disk_cache.KERNELS._replace(max_bytes=250)
    for key in "ab":
        disk_cache.put(key, bytes(100), small)
    for entry in (paths.cache() / "entries").iterdir():
        os.utime(entry, (1, 1))
    disk_cache.get("a")
    disk_cache.put("c", bytes(100), small)
    assert [key for key in "abc" if disk_cache.get(key)] == ["a", "c"]


def test_small_entries_share_a_survey_of_the_folder_and_stay_near_the_limit(monkeypatch):
    small, surveys, evict = disk_cache.KERNELS._replace(max_bytes=20_000), [], disk_cache._evict
    monkeypatch.setattr(disk_cache, "_evict", lambda *given: surveys.append(evict(*given)))
    for key in range(500):
        disk_cache.put(str(key), bytes(50), small)
    held = sum(entry.stat().st_size for entry in (paths.cache() / "entries").iterdir())
    assert len(surveys) == 125 and 19_000 < held <= 20_200


def test_a_cache_that_cannot_be_written_is_no_error(home):
    home.write_text("a file where the folder should be")
    disk_cache.put("key", b"contents")
    assert disk_cache.get("key") is None


def modes():
    folder = paths.cache()
    return {stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.rglob("*"))}


@pytest.mark.parametrize("is_inherited", [False, True])
def test_only_its_user_can_enter_it(is_inherited):
    mask = os.umask(0)
    try:
        if is_inherited:
            (paths.cache() / "entries").mkdir(parents=True)
        disk_cache.put("key", b"contents")
    finally:
        os.umask(mask)
    assert modes() == {0o700, 0o600} and disk_cache.get("key") == b"contents"


def test_another_users_folder_is_not_used(monkeypatch):
    disk_cache.put("key", b"contents")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    disk_cache.put("other", b"contents")
    assert disk_cache.get("key") is None
    assert len(list((paths.cache() / "entries").iterdir())) == 1


@pytest.mark.parametrize("change", ["writable", "link", "pipe", "renamed"])
def test_what_others_could_have_left_is_a_miss(tmp_path, change):
    disk_cache.put("key", b"contents")
    [entry] = (paths.cache() / "entries").iterdir()
    if change == "writable":
        entry.chmod(0o666)
    else:
        moved = entry.rename(tmp_path / "moved")
        if change == "link":
            entry.symlink_to(moved)
        elif change == "pipe":
            os.mkfifo(entry)
        else:
            disk_cache.put("other", b"other contents")
            next(entry.parent.iterdir()).rename(entry)
    assert disk_cache.get("key") is None
