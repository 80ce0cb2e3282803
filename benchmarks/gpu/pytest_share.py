"""A pytest plugin that deals the selected tests among processes, where xdist may be absent."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--share", nargs=2, type=int, default=(0, 1), metavar=("INDEX", "COUNT"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    index, count = config.getoption("share")
    items[:] = items[index::count]


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    """There may be more processes than tests, but the first must get one."""
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and session.config.getoption("share")[0]:
        session.exitstatus = pytest.ExitCode.OK
