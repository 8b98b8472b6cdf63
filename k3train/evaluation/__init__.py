"""Judging stored weights: loss on documents, and the tasks of lm-eval."""
