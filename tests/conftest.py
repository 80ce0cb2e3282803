import functools
import shutil

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family) is a transformers model and the folder that it is saved in."""

    @functools.cache
    def make(family):
        from tests.support import tiny_models

        model, folder = tiny_models.build(family), tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        return model, folder

    return make


@pytest.fixture
def editable(tiny, tmp_path):
    """Like `tiny`, with a folder that the test may change."""

    def copy(family):
        model, folder = tiny(family)
        return model, shutil.copytree(folder, tmp_path / family)

    return copy
