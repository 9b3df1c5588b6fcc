"""What scans learn of the rows without a model: the survey, the sample, scales and ranks."""
