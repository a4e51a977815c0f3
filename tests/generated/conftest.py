import pytest

pytest.register_assert_rewrite("tests.generated.libraries")

from tests.generated.libraries import Libraries  # noqa: E402


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return Libraries(tmp_path_factory.mktemp("generated"))
