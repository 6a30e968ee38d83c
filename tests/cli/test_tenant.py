import pytest

from keyengine import Request
from support import make_engine, run_cli


def handle_in_keys(salt):
    return make_engine().keys(Request([1], cache_salt=salt)).scope.tenant


def test_it_prints_the_handle_that_is_in_a_salt_s_keys():
    salts = ["acme", " acme ", "tenant/ü"]
    piped = run_cli("tenant", stdin=f"{salts[0]}\r\n{salts[1]}\n{salts[2]}").stdout
    assert piped.splitlines() == list(map(handle_in_keys, salts))
    assert run_cli("tenant", "--salt", "two\nlines").stdout == handle_in_keys("two\nlines") + "\n"


@pytest.mark.parametrize(
    ("stdin", "message"),
    [("", "give a salt"), ("secret\n\n", "salt 2 is empty"), ("secret" * 999, "past the limit")],
    ids=["none", "empty", "long"],
)
def test_a_bad_salt_prints_no_handle_and_is_not_quoted(stdin, message):
    done = run_cli("tenant", stdin=stdin, status=2)
    assert message in done.stderr
    assert "secret" not in done.stderr
    assert done.stdout == ""
