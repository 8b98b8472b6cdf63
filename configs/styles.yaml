# How `k3train rephrase` is asked to write. Copy this file, and give yours with --styles.
version: 1
styles:
  encyclopedia: as an encyclopedia would, in a neutral and compact way
  textbook: as a passage of a textbook, which takes the points in their logical order
  plain: in short sentences and plain words
  questions: as questions, each with an answer that is a full sentence
  lecture: as it would be said aloud in a lecture
  report: as a news report, with the main point first
perspectives:
  newcomer: for a reader who is new to the subject
  expert: for a specialist
  practitioner: for someone who will put it to use
