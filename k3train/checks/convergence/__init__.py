"""Small runs that show that the trainer still learns, and the recorded bands that judge them."""
