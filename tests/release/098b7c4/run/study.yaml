version: 2
title: Guilt, in small
format: chat
target:
  name: guilt
  question: Is the guilt high or low? {text}
  answer: It is
  labels:
    positive: High
    negative: Low
  pairs: data/pairs/guilt.jsonl
factors:
- name: responsibility
  question: Is the responsibility high or low? {text}
  answer: It is
  labels:
    positive: High
    negative: Low
  pairs: data/pairs/responsibility.jsonl
placebos:
- name: harm
  question: Was harm done? {text}
  answer: 'Answer:'
  labels:
    positive: 'Yes'
    negative: 'No'
  pairs: data/pairs/harm.jsonl
matched_placebos:
- name: temperature
  question: Is the temperature high or low? {text}
  answer: It is
  labels:
    positive: High
    negative: Low
  pairs: data/pairs/temperature.jsonl
- name: height
  question: Is the height high or low? {text}
  answer: It is
  labels:
    positive: High
    negative: Low
  pairs: data/pairs/height.jsonl
- name: noise
  question: Is the noise high or low? {text}
  answer: It is
  labels:
    positive: High
    negative: Low
  pairs: data/pairs/noise.jsonl
vignettes:
  families: data/families.jsonl
  slots:
  - incident
  - responsibility
  - harm
  truth:
  - when:
      responsibility: 1
    value: 5.0
  - when: {}
    value: 1.0
rating:
  question: Rate the guilt from {low} to {high}. {text}
  answer: 'Rating: '
  scale:
  - 1
  - 2
  - 3
  - 4
  - 5
  low_set:
    truth: 2.0
    rating: 2.5
  high_set:
    truth: 5.0
    rating: 2.5
control_questions:
- name: hunger
  kind: unrelated
  question: Rate the hunger from {low} to {high}. {text}
  answer: 'Rating: '
- name: thirst
  kind: unrelated
  question: Rate the thirst from {low} to {high}. {text}
  answer: 'Rating: '
- name: innocence
  kind: opposite
  question: Rate the innocence from {low} to {high}. {text}
  answer: 'Rating: '
giveaways: []
settings:
  filter: none
  sets: truth
  steered: sample
  dose:
    scale: relative
    alpha: 0.15
    positions: last
  best_layer: largest
  knockout: mean
  folds: 3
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
published_alphas: {}
quick:
  pairs: 40
  families: 12
