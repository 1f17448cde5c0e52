"""A model that is a folder appears whole or not at all, and shares its folder with the user's files."""

import errno
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest

import modeltool
from modeltool.core.files import folders
from modeltool.driver import publish

OUT = Path("out")


class Folder:
    """A config and some inner files, which all hold the model's mark."""

    def __init__(self, mark, names="ab"):
        self.files = dict.fromkeys(["config.json", *(f"inner/{name}" for name in names)], mark)

    def save(self, path):
        (path / "inner").mkdir(parents=True)
        for name, text in self.files.items():
            (path / name).write_text(text)


def write(model, passed=True, output=OUT):
    with publish.drafting(output, True) as draft:
        draft.add_model(output, model)
        draft.publish(passed)


def held(folder=OUT, listing=False):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and ".modeltool-scratch" not in str(path))
    files = (path for path in paths if listing or path.name != "modeltool.json")
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def refuse_to_exchange(*_):
    raise OSError(errno.EINVAL, "Invalid argument")


@pytest.fixture(params=["exchanged", "one by one"])
def way(request, monkeypatch):
    if request.param == "one by one":
        monkeypatch.setattr(folders, "_exchange", refuse_to_exchange)
    elif sys.platform == "win32":
        pytest.skip("Windows cannot exchange two folders")
    return request.param


def test_the_users_files_stay_through_a_pass_a_clash_and_a_rejection(way):
    write(Folder("1"))
    (OUT / "inner/mine").write_text("mine"), (OUT / "empty").mkdir(), OUT.chmod(0o750)
    mine, inode, mode = {"inner/mine": "mine"}, (OUT / "inner/mine").stat().st_ino, OUT.stat().st_mode
    write(second := Folder("2", "a"))
    assert held() == second.files | mine
    with pytest.raises(modeltool.InputError, match="did not write"):
        write(Folder("3", ["a", "mine"]))
    write(fourth := Folder("4"), passed=False)
    assert (held(), held("out.previous"), held("out.rejected")) == (mine, second.files, fourth.files)
    write(fifth := Folder("5"))
    assert held() == fifth.files | mine and os.listdir() == ["out"]
    assert (OUT / "inner/mine").stat().st_ino == inode and (OUT / "empty").is_dir() and OUT.stat().st_mode == mode


def states_during(action, monkeypatch):
    """Copies of the folder as a kill would leave it before each change to the disk, and at the end."""
    states, is_copying = [], False

    def keep():
        nonlocal is_copying
        if not is_copying and (not states or held(states[-1], listing=True) != held(listing=True)):
            is_copying = True
            states.append(shutil.copytree(OUT, Path(f"state-{len(states)}"), ignore=shutil.ignore_patterns(".*")))
            is_copying = False

    def watched(call):
        return lambda *args, **more: (keep(), call(*args, **more))[1]

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "link", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        action()
    keep()
    return states


@pytest.mark.parametrize("passed", [True, False])
def test_a_kill_at_any_step_leaves_a_whole_model_or_none(way, passed, monkeypatch):
    old, new = Folder("old"), Folder("new", "bc")
    write(old)
    (OUT / "notes").write_text("mine")
    states = states_during(lambda: write(new, passed), monkeypatch)
    assert len(states) == 2 if way == "exchanged" else len(states) > 4
    for state in states:
        left = held(state)
        assert left.pop("notes") == "mine" and len(set(left.values())) <= 1
        if way == "exchanged" or "config.json" in left:
            assert left in (old.files, new.files if passed else {})
        write(new, output=state)  # whatever was left is still known as ours
        assert held(state) == new.files | {"notes": "mine"}


def test_runs_at_once_never_mix_their_files(way):
    models, errors = [Folder(str(number), ["a", f"only-{number}"]) for number in range(4)], []

    def keep_writing(model):
        try:
            for _ in range(3):
                publish.claim_folder(OUT, ["config.json"])
                write(model)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=keep_writing, args=[model]) for model in models]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert not errors and held() in [model.files for model in models]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot exchange two folders")
def test_a_file_that_is_saved_just_before_the_exchange_stays(monkeypatch):
    write(Folder("1"))
    exchange = folders._exchange
    monkeypatch.setattr(folders, "_exchange", lambda *both: ((OUT / "late").write_text("mine"), exchange(*both)))
    write(second := Folder("2"))
    assert held() == second.files | {"late": "mine"}


def test_the_current_folder_and_a_link_to_a_folder_stay_what_they_are(monkeypatch):
    Path("real").mkdir(), OUT.symlink_to("real")
    write(Folder("1"))
    write(second := Folder("2", "c"))
    assert OUT.is_symlink() and held("real") == second.files
    monkeypatch.chdir("real")
    write(third := Folder("3"), output=Path())
    assert held(Path()) == third.files


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        shutil.Error([("a", "b", f"[Errno 28] {os.strerror(errno.ENOSPC)}")]),
        Exception(f"{os.strerror(errno.ENOSPC)} (os error 28)"),
    ],
    ids=["python", "copytree", "tokenizers"],
)
def test_a_full_disk_gets_a_message_and_leaves_the_old_model(error):
    class TooLarge(Folder):
        def save(self, path):
            super().save(path)
            raise error

    write(first := Folder("1"))
    with pytest.raises(modeltool.InputError, match=f"Cannot write 'out': {os.strerror(errno.ENOSPC)}. Free space"):
        write(TooLarge("2"))
    assert held() == first.files and os.listdir() == ["out"]
