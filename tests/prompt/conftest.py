import pytest

from prompt.prompting import Prompter


@pytest.fixture
def prompter(build_dir, tmp_path):
    """Relative paths in its requests start from tmp_path."""
    return Prompter(build_dir, tmp_path)
