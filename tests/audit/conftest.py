import sys

import pytest

from tests.audit.zoo import write_zoo
from tests.support import copy_case, run


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    """A folder in which the story has run and died. Leave it as it is."""
    folder = copy_case("story", tmp_path_factory.mktemp("story"))
    assert run(folder, sys.executable, "story.py").returncode == 0
    return folder


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A folder `run` with every way to lay tensors out, and faults in some. Leave it as it is."""
    folder = tmp_path_factory.mktemp("zoo")
    write_zoo(folder / "run")
    return folder
