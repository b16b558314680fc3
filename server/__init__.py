"""The compile service: its protocol, app, workers, stores and daemon."""
