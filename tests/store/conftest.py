import uuid

import pytest

from memeray.store.artifacts import Store
from memeray.store.location import Location


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path):
    is_local = request.param == "disk"
    return Location.parse(str(tmp_path) if is_local else f"{request.getfixturevalue('bucket')}/{uuid.uuid4().hex}")


@pytest.fixture
def store(root):
    return Store(root)
