import sys

import pytest

from tests.support import copy_case, run


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    """A folder in which the story has run and died. Leave it as it is."""
    folder = copy_case("story", tmp_path_factory.mktemp("story"))
    assert run(folder, sys.executable, "story.py").returncode == 0
    return folder
