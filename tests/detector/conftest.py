from tests.analysis.conftest import fewest_draws  # noqa: F401
