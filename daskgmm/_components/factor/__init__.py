"""Factor analysers: normal components with a low-rank covariance, for wide data."""
