"""Image and shape metrics for losses, validation and evaluation. Each score is a torchmetrics `Metric`."""
