# No run trains under this: the interface of `direct`, the aids of `terminal`, and the prompt of `delegating`.
modules:
  - system: {text: "You lead this task. Work on it yourself or hand parts on, and check the outcome."}
  - functions
  - memory
  - truncate: {characters: 6000}
