"""What a file keeps when `save` replaces it."""

import os
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest

import middleware as mw

pytestmark = pytest.mark.mpi_ranks(1)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can stand in for other users")
OWNER, SAVER, GROUP = 61001, 61002, 61003
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
# Linux's form of user::rw- user:OWNER:rw- group::r-- mask::rw- other::---
ENTRIES = (1, 6, -1), (2, 6, OWNER), (4, 4, -1), (16, 6, -1), (32, 0, -1)
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ENTRIES)


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:  # other users cannot reach pytest's folders
        os.chmod(folder, 0o777)
        mw.zeros(3).save(Path(folder, "u.npy"))
        yield Path(folder, "u.npy")


def attributes(path):
    found = path.stat()
    extended = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return found.st_uid, found.st_gid, found.st_mode & 0o7777, extended


def set_extended(path, name, value):
    try:
        os.setxattr(path, name, value)
    except OSError as error:
        pytest.skip(f"cannot set {name} here: {error}")


def assert_kept(path):
    before = attributes(path)
    mw.zeros(4).save(path)
    assert attributes(path) == before and np.load(path).shape == (4,)


def test_links_are_followed_even_to_a_missing_file(path):
    link, outer = path.with_name("latest"), path.with_name("outer")
    link.symlink_to(path.name)
    outer.symlink_to(link)
    path.chmod(0o640)
    assert_kept(outer)
    path.unlink()
    mw.zeros(5).save(outer)
    assert link.is_symlink() and outer.is_symlink() and np.load(path).shape == (5,)


def test_a_new_file_gets_the_usual_mode(path):
    path.with_name("usual").touch()
    assert attributes(path) == attributes(path.with_name("usual"))


@pytest.mark.parametrize(("name", "value"), [("user.run", b"7"), (ACCESS, ACL)], ids=["user", "acl"])
def test_extended_attributes_are_kept(path, name, value):
    set_extended(path, name, value)
    assert_kept(path)


def test_a_file_gains_no_acl_from_its_folder(path):
    set_extended(path.parent, DEFAULT, ACL)
    assert_kept(path)


@needs_root
def test_root_keeps_the_owner_and_the_group(path):
    os.chown(path, OWNER, GROUP)
    path.chmod(0o6750)
    assert_kept(path)


@needs_root
@pytest.mark.parametrize(
    ("groups", "before", "after"), [([GROUP], 0o6470, (GROUP, 0o2470)), ([], 0o6666, (os.getegid(), 0o666))]
)
def test_another_user_keeps_what_is_allowed(path, groups, before, after):
    os.chown(path, OWNER, GROUP)
    path.chmod(before)
    u, own_groups = mw.zeros(4), os.getgroups()
    try:
        os.setgroups(groups)
        os.seteuid(SAVER)
        u.save(path)
    finally:
        os.seteuid(0)
        os.setgroups(own_groups)
    assert attributes(path)[:3] == (SAVER, *after) and np.load(path).shape == (4,)
