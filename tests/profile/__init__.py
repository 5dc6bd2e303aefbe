import pytest

pytest.register_assert_rewrite("tests.profile.sites")
