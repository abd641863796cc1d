import sys

import pytest

from convcli.native import llvm


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(llvm, "_CACHE_FOLDER", tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    return tmp_path


def test_code_is_cached_for_its_own_recipe_only(folder):
    assert [llvm.cached_machine_code(recipe, code.encode) for recipe, code in ("a1", "a2", "b3")] == [b"1", b"1", b"3"]


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"x"])
def test_a_damaged_file_is_never_run(folder, damage):
    llvm.cached_machine_code("a", lambda: b"first")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert (
        llvm.cached_machine_code("a", lambda: b"second") == llvm.cached_machine_code("a", lambda: b"third") == b"second"
    )


def test_nothing_needs_to_be_written(folder, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert llvm.cached_machine_code("a", lambda: b"1") == b"1" and not list(folder.iterdir())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    folder.rmdir()
    assert llvm.cached_machine_code("a", lambda: b"2") == b"2"
