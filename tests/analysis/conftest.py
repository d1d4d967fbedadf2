import pytest

from reslens.tasks.classify import cross_validation


@pytest.fixture(scope="module")
def fewest_draws():
    """A third of the time, for tests that are not about how often a verdict is right."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cross_validation, "MAX_DRAWS", cross_validation.MIN_DRAWS)
        yield
