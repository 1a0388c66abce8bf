import pytest

from grouptune.server.hosting import Server

resource = pytest.importorskip("resource")


def test_a_low_limit_on_open_files_is_raised():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with Server(lambda key: None):
            assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= 1024
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
