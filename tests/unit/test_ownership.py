import os

import pytest

from rankwatch.system.ownership import first_user_writable

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="makes files of several owners")


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "env/lib").mkdir(parents=True)
    (tmp_path / "env/lib/module.py").touch()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/linked.py").touch()
    (tmp_path / "env/lib/link.py").symlink_to("../../elsewhere/linked.py")
    return tmp_path


def check(tree):
    return first_user_writable([f"{tree}/env/absent.cfg"], [f"{tree}/env/lib"])


def test_roots_own_tree_passes(tree):
    assert check(tree) is None


@pytest.mark.parametrize("path", ["env", "env/lib/module.py", "elsewhere", "elsewhere/linked.py"])
@pytest.mark.parametrize(
    ("owner", "group", "mode"), [(1000, 0, 0o755), (0, 50, 0o775), (0, 0, 0o757)]
)
def test_anything_on_the_way_that_a_user_can_change_is_named(tree, path, owner, group, mode):
    os.chown(tree / path, owner, group)
    os.chmod(tree / path, mode)
    assert str(tree / path) in check(tree)


@pytest.mark.parametrize("path", ["env", "env/lib"])
def test_sticky_folder_is_unsafe_where_a_new_file_would_be_loaded(tree, path):
    os.chmod(tree / path, 0o1777)
    assert check(tree) == f"everyone can write to {tree / path}"
