# One dispatching function, subagents, and a history that the model sums up.
modules:
  - system: {text: "You lead this task. Work on it yourself or hand parts on, and check the outcome."}
  - dispatcher
  - subagents
  - summarise: {characters: 6000}
