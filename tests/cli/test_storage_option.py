import click
import pytest

from tf_ps.cli.options.storage_option import storage_option


def parsed(*pairs):
    command = click.command()(storage_option(lambda storage_options: storage_options))
    return command([f"--storage-option={pair}" for pair in pairs], standalone_mode=False)


def test_each_option_has_the_type_that_pyarrow_takes():
    given = "user=1000", "external_id=007", "port=8020", "connect_timeout=1.5", "anonymous=True"
    assert list(parsed(*given).values()) == ["1000", "007", 8020, 1.5, True]


@pytest.mark.parametrize(("pair", "message"), [("port=x", "must be a number"), ("x", "NAME=VALUE")])
def test_a_malformed_option_is_refused(pair, message):
    with pytest.raises(click.BadParameter, match=message):
        parsed(pair)
