import shutil

import pytest

from tests.support import copy_case, nanhunt


@pytest.fixture(scope="session")
def recorded_story(tmp_path_factory):
    """A folder in which the story was recorded, and that `record` process."""
    folder = copy_case("story", tmp_path_factory.mktemp("story"))
    process = nanhunt(folder, "record", "--", "python", "story.py", API_TOKEN="s3cr3t-value")
    assert process.returncode == 0, process.stderr
    return folder, process


@pytest.fixture
def story(recorded_story):
    return recorded_story[0]


@pytest.fixture
def store_copy(story, tmp_path):
    """The story's runs in a store of their own, free to damage."""
    return shutil.copytree(story / ".nanhunt", tmp_path / ".nanhunt")
