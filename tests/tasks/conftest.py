import pytest

from tests.pretrained.checkpoints import make


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A tiny random BERT."""
    make(folder := tmp_path_factory.mktemp("encoder"), "Bert", "Model")
    return folder
