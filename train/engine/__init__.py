"""What all training pipelines share: the trainer, losses, stages and the run directory."""
