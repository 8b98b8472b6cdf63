# A command line, skills to look up, and old turns cut off, with memories to make up for that.
modules:
  - system: {text: "You are at a terminal, and nobody will answer questions. A reply with no command ends your work."}
  - command_line
  - skills
  - memory
  - truncate: {characters: 6000}
