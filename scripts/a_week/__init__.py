"""A new team's week, with cas-manifest and with DVC and MLflow. Run it with `scripts/week`."""
