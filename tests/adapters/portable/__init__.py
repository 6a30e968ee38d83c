import pytest

pytest.register_assert_rewrite("adapters.portable.suite")
