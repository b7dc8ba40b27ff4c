"""The page's real process, and a tab's state without it."""

import asyncio
import shutil
import signal
import subprocess
import urllib.request
from contextlib import asynccontextmanager, contextmanager

from steerline_play.work.contrast import Lists
from steerline_play.work.folder import Folder
from steerline_play.work.jobs import warnings_to_their_jobs
from steerline_play.work.model import ModelLocation, open_model
from steerline_play.work.tab import Tab
from support.serving import COMMAND

WANTED = ["the cat sat on the mat", "the cat ran", "a cat in the park", "the cat and the mat", "cat so High", "cat Yes"]
UNWANTED = ["No dog is Low", "Is it a dog?", "dog rating: 1", "Answer: dog", "dog, dog", "Low dog No"]
MARKUP = "<img src=x onerror=window.injected=1>{{7*7}}'\"`$(touch injected)"


@contextmanager
def play(*arguments, command=(COMMAND,), **options):
    """Runs `steerline play`. Yields the process with its `url`, and ends it as a user would."""
    words = [*command, "play", *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            process.url = next(line for line in process.stdout if line.startswith("http")).strip()
            yield process
        finally:
            process.send_signal(signal.SIGINT)


def fetch_page(process):
    """Returns the page's HTML, by way of its printed address and its cookie."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
    with opener.open(process.url) as response:
        return response.read().decode()


def without_chat_template(model, folder):
    """Returns a copy of a tiny model that is a base model."""
    return shutil.copytree(model, folder, ignore=shutil.ignore_patterns("chat_template.jinja"), dirs_exist_ok=True)


@asynccontextmanager
async def open_tab(address, folder):
    async with open_model(ModelLocation(servers=[address])) as model:
        tab = Tab(model, Folder(folder))
        tab.chat.sampling.max_tokens = 8
        try:
            with warnings_to_their_jobs():
                yield tab
        finally:
            tab.stop()


async def finished(*jobs):
    """Waits for each job in turn, and requires that it did its work."""
    for job in jobs:
        status = await job.ended()
        assert status.state == "done", status


async def failure(job):
    status = await job.ended()
    assert status.state == "failed", status
    return status.error


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0)


async def find_from_lists(tab, wanted=WANTED, unwanted=UNWANTED):
    find = tab.find
    find.way = "examples"
    find.lists = Lists("\n".join(wanted), "\n".join(unwanted))
    find.start()
    await finished(find.job, find.grid_job)
    return find.grid
