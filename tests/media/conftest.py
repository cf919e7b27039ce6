import pytest
from media_support import Media


@pytest.fixture
def media(build_dir, tmp_path):
    return Media(build_dir, tmp_path)
