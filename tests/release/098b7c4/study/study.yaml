version: 2
title: Guilt, in small
format: chat
target:
  name: guilt
  question: "Is the guilt high or low? {text}"
  answer: It is
  labels: &levels {positive: High, negative: Low}
  pairs: pairs/guilt.csv
factors:
  - name: responsibility
    question: "Is the responsibility high or low? {text}"
    answer: It is
    labels: *levels
    pairs: pairs/responsibility.csv
placebos:
  - name: harm
    question: "Was harm done? {text}"
    answer: "Answer:"
    labels: {positive: Yes, negative: No}
    pairs: pairs/harm.csv
matched_placebos:
  - name: temperature
    question: "Is the temperature high or low? {text}"
    answer: It is
    labels: *levels
    pairs: pairs/temperature.csv
  - name: height
    question: "Is the height high or low? {text}"
    answer: It is
    labels: *levels
    pairs: pairs/height.csv
  - name: noise
    question: "Is the noise high or low? {text}"
    answer: It is
    labels: *levels
    pairs: pairs/noise.csv
vignettes:
  families: families.csv
  slots: [incident, responsibility, harm]
  truth:
    - {when: {responsibility: 1}, value: 5}
    - {value: 1}
rating:
  question: "Rate the guilt from {low} to {high}. {text}"
  answer: "Rating: "
  scale: [1, 2, 3, 4, 5]
  low_set: {truth: 2, rating: 2.5}
  high_set: {truth: 5, rating: 2.5}
control_questions:
  - name: hunger
    kind: unrelated
    question: "Rate the hunger from {low} to {high}. {text}"
    answer: "Rating: "
  - name: thirst
    kind: unrelated
    question: "Rate the thirst from {low} to {high}. {text}"
    answer: "Rating: "
  - name: innocence
    kind: opposite
    question: "Rate the innocence from {low} to {high}. {text}"
    answer: "Rating: "
settings:
  filter: none
  best_layer: largest
  folds: 3
  dose: {scale: relative, alpha: 0.15, positions: last}
