"""Statistics and histograms of tensors, computed on their own device."""
