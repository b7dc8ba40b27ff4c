version: v2
lint:
  use: [STANDARD, COMMENTS]
breaking:
  use: [FILE]
