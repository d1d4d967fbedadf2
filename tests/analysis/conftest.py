import pytest

from reslens.tasks.analysis import cross_validation


@pytest.fixture(scope="module", autouse=True)
def fewest_draws():
    """Small runs get the draws of large ones, which takes a third of the time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cross_validation, "MAX_DRAWS", cross_validation.MIN_DRAWS)
        yield
