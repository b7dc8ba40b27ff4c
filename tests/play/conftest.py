import pytest

from support.forked import forked_server
from support.playing import open_tab, without_chat_template


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def tab(server, tmp_path):
    """A tab on the tiny Llama, whose folder is `tmp_path`."""
    async with open_tab(server.address, tmp_path) as opened:
        yield opened


@pytest.fixture(scope="module")
def base_server(tiny_model, tmp_path_factory):
    with forked_server(without_chat_template(tiny_model(), tmp_path_factory.mktemp("base"))) as server:
        yield server
