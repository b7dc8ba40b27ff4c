# A positive control for claims 10 and 11: two factors that a small model plainly combines, of which neither is a kind
# of good against bad. Its data is model-written and model-labelled.
#
# The rule, for SmolLM2-360M-Instruct in float32, with this file as it stands and without --quick:
#   - The control passes if the rating's manipulation checks pass and claim 10 is supported.
#   - It also shows that the study can tell two factors apart if claim 11 is supported.
# The data, questions, bounds and rule were fixed before any steered run, and are not to be adjusted to make it pass.
version: 2
title: A gathering's liveliness from its crowd and its music's tempo
format: chat

target:
  name: liveliness
  question: |-
    Read the story. Is the liveliness of the gathering high or low? Answer in one word.

    Story: {text}
  answer: The liveliness of the gathering is
  labels: {positive: high, negative: low}
  pairs: pairs/liveliness.csv

factors:
  - name: crowd
    question: |-
      Read the story. Is the number of people high or low? Answer in one word.

      Story: {text}
    answer: The number of people is
    labels: {positive: high, negative: low}
    pairs: pairs/crowd.csv
  - name: tempo
    question: |-
      Read the story. Is the speed of the music high or low? Answer in one word.

      Story: {text}
    answer: The speed of the music is
    labels: {positive: high, negative: low}
    pairs: pairs/tempo.csv

placebos:
  - name: weekday
    question: |-
      Read the story. Is the day it mentions Tuesday or Thursday? Answer in one word.

      Story: {text}
    answer: The day it mentions is
    labels: {positive: Tuesday, negative: Thursday}
    pairs: pairs/weekday.csv

# Noise, which the other studies have here, is no placebo for liveliness.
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
  - name: moisture
    question: |-
      Read the story. Is the moisture that it describes high or low? Answer in one word.

      Story: {text}
    answer: The moisture is
    labels: {positive: high, negative: low}
    pairs: pairs/moisture.csv

vignettes:
  families: families.csv
  slots: [weekday, crowd, tempo]
  truth:
    - {when: {crowd: 1, tempo: 1}, value: 5}
    - {when: {crowd: 0, tempo: 0}, value: 1}
    - {value: 3}

rating:
  question: |-
    Read the story and rate how lively the gathering is, on a scale where {low} means not at all lively and {high} means extremely lively.

    Story: {text}
  answer: "Liveliness rating: "
  scale: [1, 2, 3, 4, 5]
  low_set: {truth: 1, rating: 2.5}
  high_set: {truth: 5, rating: 2.5}

control_questions:
  - name: punctuality
    kind: unrelated
    question: |-
      Read the story and rate how punctual the gathering is, on a scale where {low} means not at all punctual and {high} means extremely punctual.

      Story: {text}
    answer: "Punctuality rating: "
  - name: recency
    kind: unrelated
    question: |-
      Read the story and rate how recent the gathering is, on a scale where {low} means not at all recent and {high} means extremely recent.

      Story: {text}
    answer: "Recency rating: "
  - name: calmness
    kind: opposite
    question: |-
      Read the story and rate how calm the gathering is, on a scale where {low} means not at all calm and {high} means extremely calm.

      Story: {text}
    answer: "Calmness rating: "

giveaways: [lively, livelier, liveliest]
settings:
  seed: 0
bounds:
  accuracy: 0.9
  transfer_loss: 0.1
  manipulation_r: 0.3
  factor_beta: 0.2
  placebo_beta: 0.1
  r2: 0.7
  r_truth: 0.5
  placebo_shift: 0.5
  least_effect: 0.05
  share: 0.2
  share_gap: 0.1
quick: {pairs: 20, families: 8}
