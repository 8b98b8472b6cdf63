# Functions, a short prompt, and old results left out.
modules:
  - system: {text: Do the task with the tools.}
  - functions
  - drop_results: {characters: 8000}
