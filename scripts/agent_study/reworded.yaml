# No run trains under this: the interface of `direct`, with a new prompt and another way to shorten history.
modules:
  - system: {text: "Work with the tools, and check the outcome."}
  - functions
  - truncate: {characters: 6000}
