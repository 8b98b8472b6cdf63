"""What is called with each step's metrics: the display, the dashboards and users' functions."""
