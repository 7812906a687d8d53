import io
import shutil
import tarfile
import zipfile

import pytest

from rsfast.api.data import convert
from rsfast.imagery import limits
from rsfast.runtime.errors import RsfastError
from tests.data.making import assert_holds, class_folders, write_rar

SUFFIXES = [".zip", ".tar", ".tar.gz", ".tar.xz", ".rar"]


def pack(path, members):
    if path.suffix == ".rar":
        write_rar(path, members)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w" if path.suffix == ".tar" else f"w:{path.suffix[1:]}") as archive:
            for name, content in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture
def members(root):
    return {name: (root / name).read_bytes() for name in class_folders(root)}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_archive_converts_as_its_folder_does(root, home, members, suffix):
    wrapped = {f"Set/{name}": content for name, content in members.items()}
    data = convert(pack(root.with_name(f"v1.2{suffix}"), wrapped | {"__MACOSX/Set/a/._a0.png": b"junk"}))
    assert (data.name, data.content_hash) == ("v1.2", convert(root).content_hash)
    assert [path.name for path in home.iterdir()] == ["datasets"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["../out.png", "/tmp/out.png", "a/../../out.txt", "C:\\out.png"])
def test_a_path_that_leaves_the_archive_is_refused(root, members, suffix, name):
    with pytest.raises(RsfastError, match="leaves its folder"):
        convert(pack(root.with_suffix(suffix), members | {name: members["a/a0.png"]}))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_cut_off_archive_is_refused(root, members, suffix):
    archive = pack(root.with_suffix(suffix), members)
    kept = 5 * 1024 if suffix == ".tar" else archive.stat().st_size - 200  # a tar, just between two members
    archive.write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(RsfastError, match="Cannot read"):
        convert(archive, skip_bad=True)


@pytest.mark.parametrize("suffix", [".zip", ".tar.gz"])
def test_an_archive_that_expands_too_far_is_refused(root, members, suffix, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 20)
    with pytest.raises(RsfastError, match="200 times its size"):
        convert(pack(root.with_suffix(suffix), members | {"a/bomb.png": bytes(4 << 20)}))


def test_a_macos_zip_has_utf8_names_without_the_flag(root, members):
    archive = pack(
        root.with_suffix(".zip"), {name.replace("a/", "forXXt/"): each for name, each in members.items()}
    )
    archive.write_bytes(archive.read_bytes().replace(b"forXXt", "forêt".encode()))
    assert convert(archive).classes == ("b", "forêt")


def test_a_tar_may_hold_hard_links_but_no_symbolic_ones(root):
    pixels = class_folders(root)
    (root / "b/again.png").hardlink_to(root / "b/b0.png")
    assert_holds(
        convert(shutil.make_archive(root, "tar", root)), pixels | {"b/again.png": pixels["b/b0.png"]}
    )
    (root / "b/link.png").symlink_to(root / "b/b0.png")
    with pytest.raises(RsfastError, match="holds a link"):
        convert(shutil.make_archive(root, "tar", root))
