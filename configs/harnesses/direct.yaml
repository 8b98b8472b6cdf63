# Functions, a short prompt, and old results left out.
modules:
  - system: {text: Do the task with the tools. Then say briefly what you did.}
  - functions
  - drop_results: {characters: 8000}
