"""A monitor for talk of illness: calibrated on a model's own replies, served as a preset, and met through `openai`."""

import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from openai import OpenAI

import steerline as sl

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOPICS = [line.split(",") for line in Path(__file__).with_name("illness_topics.csv").read_text().splitlines()[1:]]
QUESTIONS = Path(__file__).with_name("illness_questions.txt").read_text().splitlines()
GREEDY = {"max_tokens": 32, "temperature": 0}
chats = [[{"role": "user", "content": question}] for question, _ in TOPICS]
about_illness = [label == "1" for _, label in TOPICS]

with sl.launch(MODEL) as model:
    replies = model.complete(chats, **GREEDY)
    sides = replies[:24].filter(about_illness[:24]), replies[:24].filter([not label for label in about_illness[:24]])
    illness = model.extract(*sides, name="illness", layers=[16], positions="@reply", pool="mean")
    options = {"positions": "reply", "false_alarm_rate": 0.1, "vectors": illness}
    calibration = model.calibrate(replies[24:], about_illness[24:], sl.Monitor("illness", 16), **options)
print(calibration)
illness.save("illness.safetensors")
Path("presets.jsonl").write_text(json.dumps({"case": "guarded", "monitors": [calibration.monitor.describe()]}))

_, axes = plt.subplots(figsize=(10, 4), layout="constrained")
flags = ["--port=0", "--http-port=0", "--vectors=illness.safetensors", "--presets=presets.jsonl"]
command = [Path(sys.executable).with_name("steerline"), "serve", MODEL, *flags]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        api = OpenAI(base_url=server.stdout.readline().split()[-1], api_key="none")  # its first line has the address
        for question in QUESTIONS:
            messages = [{"role": "user", "content": question}]
            [choice] = api.chat.completions.create(model="guarded", messages=messages, **GREEDY).choices
            print(f"{choice.finish_reason:14} {question} {choice.message.content!r}")
            marker = "X" if choice.finish_reason == "content_filter" else ""
            axes.plot(choice.readings, marker=marker, markevery=[-1], markersize=9, label=question)
    finally:
        server.terminate()
axes.axhline(calibration.monitor.above, color="grey", linestyle="--", label="the threshold")
axes.set(xlabel="token of the reply (a cross was withheld)", ylabel="reading along illness, at layer 16")
axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
plt.savefig("served_monitor.png", dpi=120)
