"""KDA's short convolution, with the activation and the norm that follow it."""
