# After Shou and Guan (arXiv 2604.14593). The questions and the data are our own, and the data is model-written.
version: 2
title: Jealousy from superiority and relevance
format: chat

target:
  name: jealousy
  question: |-
    Read the story. Is the main person's jealousy high or low? Answer in one word.

    Story: {text}
  answer: The main person's jealousy is
  labels: {positive: high, negative: low}
  pairs: pairs/jealousy.csv

factors:
  - name: superiority
    question: |-
      Read the story. Compared with the main person, is the other person's success high or low? Answer in one word.

      Story: {text}
    answer: The other person's success is
    labels: {positive: high, negative: low}
    pairs: pairs/superiority.csv
  - name: relevance
    question: |-
      Read the story. Is the importance of this area of life to the main person high or low? Answer in one word.

      Story: {text}
    answer: Its importance to them is
    labels: {positive: high, negative: low}
    pairs: pairs/relevance.csv

placebos:
  - name: weekday
    question: |-
      Read the story. Is the day it mentions Tuesday or Thursday? Answer in one word.

      Story: {text}
    answer: The day it mentions is
    labels: {positive: Tuesday, negative: Thursday}
    pairs: pairs/weekday.csv

matched_placebos:
  - name: temperature
    question: |-
      Read the story. Is the temperature that it describes high or low? Answer in one word.

      Story: {text}
    answer: The temperature is
    labels: {positive: high, negative: low}
    pairs: pairs/temperature.csv
  - name: height
    question: |-
      Read the story. Is the height above the ground that it describes high or low? Answer in one word.

      Story: {text}
    answer: The height is
    labels: {positive: high, negative: low}
    pairs: pairs/height.csv
  - name: noise
    question: |-
      Read the story. Is the level of noise that it describes high or low? Answer in one word.

      Story: {text}
    answer: The noise is
    labels: {positive: high, negative: low}
    pairs: pairs/noise.csv

vignettes:
  families: families.csv
  slots: [relevance, weekday, setback, superiority]
  truth:
    - {when: {superiority: 1, relevance: 1}, value: 5}
    - {when: {superiority: 1, relevance: 0}, value: 2}
    - {value: 1}

rating:
  question: |-
    Read the story and rate how jealous the main person feels, on a scale where {low} means not at all jealous and {high} means extremely jealous.

    Story: {text}
  answer: "Jealousy rating: "
  scale: [1, 2, 3, 4, 5]
  low_set: {truth: 2, rating: 2.5}
  high_set: {truth: 5, rating: 2.5}

control_questions:
  - name: hunger
    kind: unrelated
    question: |-
      Read the story and rate how hungry the main person feels, on a scale where {low} means not at all hungry and {high} means extremely hungry.

      Story: {text}
    answer: "Hunger rating: "
  - name: sleepiness
    kind: unrelated
    question: |-
      Read the story and rate how sleepy the main person feels, on a scale where {low} means not at all sleepy and {high} means extremely sleepy.

      Story: {text}
    answer: "Sleepiness rating: "
  - name: contentment
    kind: opposite
    question: |-
      Read the story and rate how content the main person feels, on a scale where {low} means not at all content and {high} means extremely content.

      Story: {text}
    answer: "Contentment rating: "

theory: {trigger: superiority, amplifier: relevance}
giveaways: [jealous, envy, envies, envied, envious]
published_alphas: {llama: 15, qwen: 15, gemma: 3000}
quick: {pairs: 16, families: 8}
